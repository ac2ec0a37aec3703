"""Says what a job's step counts, and which phase a rank is in."""

from hangwatch_coordinator.catalog.phases import Phase, phase_of
from hangwatch_coordinator.model.assessment import Assessment, StepKey
from hangwatch_proto.counter_names import SCRIPT, TRAINER, restarts_each_epoch

_PHASE_HOLDS_S = 5.0
"""An older stack says nothing of the present phase."""


def step_name(key: StepKey | None) -> str | None:
    """Say in words what a job's step counts, or return None if it has no step counter."""
    if key is None:
        return None
    function, name = key
    if function == TRAINER:
        return f"the trainer's {name}"
    if function == SCRIPT:
        return f"the script's `{name}`"
    within = ", within the epoch" if restarts_each_epoch(function, name) else ""
    return f"`{name}` in {function}(){within}"


def present_phase(each: Assessment, now: float) -> Phase | None:
    """Return whether a rank trains, evaluates or saves, or None if no recent stack shows it."""
    if each.stack is None or each.rank.exit or each.thread.confirmed_at < now - _PHASE_HOLDS_S:
        return None
    is_stepping = each.step is not None and each.step.changed_at > now - _PHASE_HOLDS_S
    return phase_of(each.stack) or (Phase.TRAIN if is_stepping else None)
