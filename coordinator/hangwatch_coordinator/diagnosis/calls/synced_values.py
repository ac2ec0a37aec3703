"""Finds a logged value, such as a metric, that a framework reduces on only some of the ranks.

The framework reduces it long after it was logged, so the hang is far from the line at fault.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.diagnosis.calls.limits import JUST_SYNCED_CALLS
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.collectives import KeyDifference
from hangwatch_coordinator.model.records import Record, SyncedValue


def find_key_difference(
    assessments: Iterable[Assessment], records: Mapping[int, Record]
) -> KeyDifference | None:
    """Return a logged value that only some ranks sync.

    It counts only if a rank syncs such values now or has just done so. Otherwise the hang has
    another cause.
    """
    if not any(record.synced for record in records.values()):
        return None
    if not any(_has_just_synced(each, records.get(each.rank.rank)) for each in assessments):
        return None
    having: dict[tuple[str, str], list[int]] = defaultdict(list)
    values: dict[tuple[str, str], SyncedValue] = {}
    for number, record in sorted(records.items()):
        for key, value in {(v.hook, v.key): v for v in record.synced if v.hook}.items():
            having[key].append(number)
            if key not in values or value.is_current:
                values[key] = value
    # A rank that is further on in the epoch has run hooks that the others have yet to reach.
    reached = {hook for (hook, _), ranks in having.items() if len(ranks) == len(records)}
    odd = [key for key, ranks in having.items() if len(ranks) < len(records)]
    odd = [key for key in odd if key[0] in reached or values[key].is_current] or odd
    if not odd:
        return None
    key = max(odd, key=lambda each: values[each].is_current)
    lacking = sorted(records.keys() - set(having[key]))
    return KeyDifference(values[key], having[key], lacking, key[0] in reached)


def find_key_after_exits(
    records: Mapping[int, Record], exited: Sequence[int]
) -> KeyDifference | None:
    """Return the value that all of these ranks are reducing, which those that exited never did."""
    current = [
        next((v for v in r.synced if v.is_current and v.hook), None) for r in records.values()
    ]
    if not current or current[0] is None or any(not v or v.key != current[0].key for v in current):
        return None
    return KeyDifference(current[0], sorted(records), sorted(exited), is_hook_shared=False)


def _has_just_synced(assessment: Assessment, record: Record | None) -> bool:
    recent = record.history.calls[-JUST_SYNCED_CALLS:] if record else ()
    sites = [record.history.kinds[kind].site for kind in recent] if record else []
    return any(has_mark(stack, Mark.SYNCS_LOGGED_VALUES) for stack in (assessment.stack, *sites))
