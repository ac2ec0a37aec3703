"""How far a live job has come, as plain data: its step, what that counts, and its phase."""

from hangwatch_coordinator.catalog.counter_names import SCRIPT, TRAINER, restarts_each_epoch
from hangwatch_coordinator.catalog.phases import Phase, phase_of
from hangwatch_coordinator.diagnosis.ranks.progress import present_steps
from hangwatch_coordinator.model.assessment import Assessment, StepKey
from hangwatch_coordinator.model.documents import StepFields
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import Diagnosis

_PHASE_HOLDS_S = 5.0
"""An older stack says nothing of the present phase."""


def step_name(key: StepKey | None) -> str | None:
    if key is None:
        return None
    function, name = key
    if function == TRAINER:
        return f"the trainer's {name}"
    if function == SCRIPT:
        return f"the script's `{name}`"
    within = ", within the epoch" if restarts_each_epoch(function, name) else ""
    return f"`{name}` in {function}(){within}"


def step_fields(diagnosis: Diagnosis, now: float) -> dict[int, StepFields]:
    """For the document of each rank, by its number."""
    readings = present_steps(diagnosis.assessments)
    fields: dict[int, StepFields] = {}
    for each in diagnosis.assessments:
        step = readings.get(each.rank.rank)
        fields[each.rank.rank] = {
            "step": step.value if step else None,
            "step_age_s": round(max(0.0, now - step.at), 1) if step and step.at > NEVER else None,
            "phase": _phase(each, now),
        }
    return fields


def _phase(each: Assessment, now: float) -> Phase | None:
    if each.stack is None or each.rank.exit or each.thread.confirmed_at < now - _PHASE_HOLDS_S:
        return None
    is_stepping = each.step is not None and each.step.changed_at > now - _PHASE_HOLDS_S
    return phase_of(each.stack) or (Phase.TRAIN if is_stepping else None)
