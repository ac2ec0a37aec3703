"""Decides which Xids show that a GPU has failed, in live readings and in the kernel's log."""

from hangwatch_coordinator.catalog.xids import FATAL_XIDS, PROGRAM_XIDS, SWITCH_TIMEOUT_XID
from hangwatch_coordinator.diagnosis.ranks.limits import AFTER_PROGRAM_XID_S, XID_BEFORE_S
from hangwatch_coordinator.model.evidence import Gpu, GpuActivity, Xid

_LOST = GpuActivity.LOST  # Before Python 3.12, looking a member up is slow.


def follows_from(code: int, earlier: int, gap_s: float) -> bool:
    """Return whether an Xid is only an effect of an earlier one that a program caused.

    `gap_s` is the time between the two, which must be of the same GPU.
    """
    is_pair = code == SWITCH_TIMEOUT_XID and earlier in PROGRAM_XIDS
    return is_pair and 0 <= gap_s <= AFTER_PROGRAM_XID_S


def failing_xid(gpu: Gpu, since: float) -> Xid | None:
    """Return the first fatal Xid that explains trouble from that moment, if there is one.

    An Xid is fatal if the GPU cannot go on working after it, through no fault of a program.
    """
    recent = (xid for xid in gpu.xids if xid.at > since - XID_BEFORE_S)
    return next((xid for xid in recent if _is_fatal(xid, gpu)), None)


def has_failed(gpu: Gpu, since: float) -> bool:
    """Return whether a GPU is lost, or had a fatal Xid that explains trouble from that moment."""
    return gpu.activity is _LOST or bool(gpu.xids and failing_xid(gpu, since))


def _is_fatal(xid: Xid, gpu: Gpu) -> bool:
    return xid.code in FATAL_XIDS and not any(
        follows_from(xid.code, each.code, xid.at - each.at) for each in gpu.xids
    )
