"""Says what a diagnosis from dumps had to assume."""

from collections import Counter
from collections.abc import Mapping

from hangwatch_coordinator.diagnosis.finding import Finding
from hangwatch_coordinator.saved.members import Member
from hangwatch_coordinator.saved.numbering import BY_ORDER
from hangwatch_coordinator.saved.roles import Family
from hangwatch_coordinator.wording import agree, listing, ranks_phrase, sentence


def add(finding: Finding, members: Mapping[int, Member], family: Family, numbered_by: str) -> None:
    if finding.kind == "death":
        finding.summary += " The dump does not record which rank ended first."
    else:
        finding.summary += " One snapshot cannot prove a hang."
    if numbered_by == BY_ORDER:
        finding.summary += " Ranks are numbered by order: the dumps do not give their numbers."
    else:
        finding.observed.append(f"Rank numbers are taken from the {numbered_by}.")
    finding.observed += map(sentence, _about_culprits(finding, members, family))
    finding.observed += map(sentence, _about_dumps(members, family))


def _about_culprits(finding: Finding, members: Mapping[int, Member], family: Family) -> list[str]:
    blamed = [members[culprit.rank.rank] for culprit in finding.culprits]
    lines = []
    if blamed and len({member.dumped.file for member in members.values()}) > 1:
        files = listing(list(dict.fromkeys(member.dumped.file for member in blamed)))
        named = ranks_phrase([culprit.rank.rank for culprit in finding.culprits])
        lines.append(f"{named} {agree(len(blamed), 'is', 'are')} in {files}")
    for culprit, member in zip(finding.culprits[:2], blamed, strict=False):
        if any(
            c.process.pid == culprit.pid and c in family.guessed for c in family.children[member]
        ):
            lines.append(
                f"process {culprit.pid} is taken for a worker of rank {culprit.rank.rank}; its "
                "dump does not name its parent"
            )
    return lines


def _about_dumps(members: Mapping[int, Member], family: Family) -> list[str]:
    lines = []
    if missing := [number for number in range(max(members)) if number not in members]:
        lines.append(f"there is no dump of {ranks_phrase(missing)}, where the fault may be")
    entries = {
        m.script for m in members.values() if m.stack and m.stack.frames[-1].function == "<module>"
    }
    if len(scripts := sorted(entries - {""})) > 1:
        lines.append(f"the dumps are of {listing(scripts)}, and may be of more than one job")
    if moved := [number for number, member in members.items() if member.has_moved]:
        lines.append(f"{ranks_phrase(moved)} moved from one dump to the next; the last is shown")
    if still := [n for n, m in members.items() if m.times_dumped > 1 and not m.has_moved]:
        lines.append(f"repeated dumps show {ranks_phrase(still)} on the same line")
    if len(members) == 1 and (moved or still):
        lines.append("if one pid in several containers was dumped, save each to its own file")
    pids = Counter(m.process.pid for m in members.values() if m.where[:3] == ("", None, None))
    if repeated := [pid for pid, count in pids.items() if pid and count > 1]:
        lines.append(
            f"pid {repeated[0]} appears more than once, and is taken for different containers' "
            "processes. Append repeated dumps of one process to the same file"
        )
    if cut := [number for number, member in members.items() if member.was_cut_off]:
        lines.append(
            f"the stack of {ranks_phrase(cut)} is cut off, and was completed from a peer's"
        )
    if count := family.left_out:
        kinds = agree(count, "launcher, worker or helper was", "launchers, workers or helpers were")
        lines.append(f"{count:,} {kinds} left out")
    return lines
