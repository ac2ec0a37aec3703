"""Puts into words why ranks that all wait cannot meet."""

from collections.abc import Sequence

from hangwatch_coordinator.diagnosis import frames, phrases
from hangwatch_coordinator.diagnosis.advice import Situation, advise
from hangwatch_coordinator.diagnosis.assess import Assessment
from hangwatch_coordinator.diagnosis.blame import Side
from hangwatch_coordinator.diagnosis.collectives import Mismatch
from hangwatch_coordinator.diagnosis.finding import Finding
from hangwatch_coordinator.wording import agree, listing, ranks_phrase, sentence


def explain(
    finding: Finding,
    suspects: Sequence[Assessment],
    sides: Sequence[Side],
    mismatch: Mismatch | None,
    deaf_peers: Sequence[str],
) -> None:
    blamed_ids = {id(suspect) for suspect in suspects}
    blamed = [side for side in sides if id(side.members[0]) in blamed_ids]
    others = [side for side in sides if id(side.members[0]) not in blamed_ids]
    finding.summary = sentence(_summary(finding, suspects, sides, blamed, others))
    if mismatch:
        finding.observed += [sentence(f"Flight Recorder, {text}") for text in mismatch.descriptions]
    finding.observed += phrases.exception_lines(suspects)
    if finding.cause == "divergent_call" and len(blamed) == 1 and others:
        finding.observed += _how_it_differs(blamed[0], others[0])
    if deaf_peers:
        finding.observed.append(
            f"TCP data sent to {listing(deaf_peers)} is not being acknowledged."
        )
    in_setup = finding.cause == "communication" and any(
        member.cause == "setup" for side in sides for member in side.members
    )
    if finding.cause == "communication" and len(sides) > 1 and not deaf_peers:
        finding.observed.append(
            "The ranks are on different lines, but nothing shows that to be unusual for them."
        )
    lead = blamed[0] if blamed and finding.cause == "divergent_call" else None
    situation = Situation(
        cause="setup" if in_setup else finding.cause,
        stack=suspects[0].stack if suspects else sides[0].stack,
        frame=finding.culprits[0].frame if finding.culprits else None,
        other_stacks=tuple(side.stack for side in others[:8] if side.stack),
        guard=lead.guard if lead else "",
        has_exception=any(suspect.rank.failure for suspect in suspects),
        wait="device" if lead and _waits_for_its_gpu(lead) else "",
        is_decided=finding.confidence != "undecided",
    )
    finding.likely, finding.next = advise(situation)


def _summary(
    finding: Finding,
    suspects: Sequence[Assessment],
    sides: Sequence[Side],
    blamed: Sequence[Side],
    others: Sequence[Side],
) -> str:
    count = len(suspects)
    if finding.cause == "communication":
        return (
            f"{phrases.waiting_sides(sides)}, and no data moves. No rank's code looks to be "
            "at fault"
        )
    if finding.cause == "rank_exited":
        codes = {suspect.rank.exit.code for suspect in suspects if suspect.rank.exit}
        how = "with code 0" if codes == {0} else "with a status that this kernel does not tell"
        return f"{phrases.who_of(suspects)} exited {how}, while {phrases.waiting_sides(sides)}"
    if finding.cause == "mismatched_call":
        if finding.confidence == "undecided":
            return (
                f"all ranks are {phrases.inside(sides[0])}, but their collectives do not match, "
                "and neither side is the larger"
            )
        return (
            f"all ranks are {phrases.inside(sides[0])}, but {phrases.who_of(suspects)} called it "
            "on another group or with another shape"
        )
    if len(sides) == 1:
        return (
            f"all ranks are {phrases.inside(sides[0])}, but {phrases.who_of(suspects)} "
            f"{agree(count, 'is', 'are')} at another step"
        )
    if finding.confidence == "undecided" or not others:
        return (
            "the ranks wait for one another in different calls, and the evidence does not say "
            f"which is wrong: {phrases.waiting_sides(sides)}"
        )
    return (
        f"{phrases.who_of(suspects)} {agree(count, 'is', 'are')} "
        f"{phrases.inside(blamed[0] if blamed else sides[0])}, "
        f"while {phrases.waiting_sides(others)}"
    )


def _waits_for_its_gpu(side: Side) -> bool:
    """As opposed to being in the collective's own call."""
    in_call = side.stack is None or frames.read(side.stack).wait in ("collective", "backward")
    return side.members[0].cause == "spinning" and not in_call


def _how_it_differs(side: Side, other: Side) -> list[str]:
    named = ranks_phrase(side.numbers)
    lines = []
    if side.guard:
        lines.append(sentence(f"only {named} went into `{side.guard.rstrip(':')}`"))
    if side.is_odd and other.is_usual:
        lines.append(
            sentence(
                f"{named} {agree(len(side.members), 'was', 'were')} not seen there while the job "
                "was healthy"
            )
        )
    return lines
