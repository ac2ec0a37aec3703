"""The line in which NVIDIA's driver reports an error of a GPU to the kernel's log."""

import re
from typing import NamedTuple

_LINE = re.compile(r"NVRM: Xid \((?:PCI:)?([^).\s]{1,16})[^)]{0,40}\): (\d{1,9})\b")


class XidLine(NamedTuple):
    """The GPU's address on the PCI bus, without its function, and the code of its error."""

    bus: str
    code: int


def xid_in(text: str, *, at_start: bool) -> XidLine | None:
    """Return the Xid that a line reports. In a saved log, times and host names stand before it."""
    found = _LINE.match(text) if at_start else _LINE.search(text)
    return XidLine(found[1].lower(), int(found[2])) if found else None
