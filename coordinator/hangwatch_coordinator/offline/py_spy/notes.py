"""Says what is missing from a job's stack dumps, and what had to be assumed in reading them."""

from collections import Counter
from collections.abc import Mapping

from hangwatch_coordinator.explain.wording import agree, listing, ranks_phrase
from hangwatch_coordinator.offline.py_spy.processes import SavedProcess, reaches_entry


def notes_on_dumps(ranks: Mapping[int, SavedProcess], left_out: int) -> list[str]:
    """Return the notes. `left_out` counts the dumped processes that have no part in a rank."""
    lines = []
    if missing := [number for number in range(max(ranks)) if number not in ranks]:
        lines.append(f"there is no dump of {ranks_phrase(missing)}, where the fault may be")
    entries = {
        m.script for m in ranks.values() if m.stack and m.stack.frames[-1].function == "<module>"
    }
    if len(scripts := sorted(entries - {""})) > 1:
        lines.append(f"the dumps are of {listing(scripts)}, and may be of more than one job")
    if moved := [number for number, saved in ranks.items() if saved.has_moved]:
        lines.append(f"{ranks_phrase(moved)} moved from one dump to the next; the last is shown")
    if still := [n for n, m in ranks.items() if m.times_dumped > 1 and not m.has_moved]:
        lines.append(f"repeated dumps show {ranks_phrase(still)} on the same line")
    if len(ranks) == 1 and (moved or still):
        lines.append("if one pid in several containers was dumped, save each to its own file")
    pids = Counter(m.process.pid for m in ranks.values() if m.placement[:3] == ("", None, None))
    if repeated := [pid for pid, count in pids.items() if pid and count > 1]:
        lines.append(
            f"pid {repeated[0]} appears more than once, and is taken for different containers' "
            "processes. Append repeated dumps of one process to the same file"
        )
    if cut := [number for number, saved in ranks.items() if saved.was_cut_off]:
        lines.append(
            f"the stack of {ranks_phrase(cut)} is cut off, and was completed from a peer's"
        )
    if short := [n for n, m in ranks.items() if m.stack and not reaches_entry(m.stack)]:
        lines.append(
            f"the stack of {ranks_phrase(short)} does not reach `<module>`: it is cut off, or the "
            "program has ended and runs its exit handlers"
        )
    if count := left_out:
        kinds = agree(count, "launcher, worker or helper was", "launchers, workers or helpers were")
        lines.append(f"{count:,} {kinds} left out")
    return lines
