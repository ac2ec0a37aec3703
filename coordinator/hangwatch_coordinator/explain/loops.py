"""Advice for a rank that left a loop in which the others still are, from that loop's source."""

from collections.abc import Iterator, Sequence

from hangwatch_coordinator.catalog.advice import EVEN_OUT
from hangwatch_coordinator.model.advice import Advice
from hangwatch_coordinator.model.stacks import Frame, Stack, blocks_of
from hangwatch_proto.frames.facts import LOOPS, BlockKind


def advice_for_leaving(left: Stack | None, inside: Sequence[Stack]) -> tuple[Advice, ...]:
    """Return advice if the source shows such a loop. `left` is None for a rank that has exited."""
    shared = blocks_of([left] if left else [])
    loops = (
        (frame, block)
        for stack in inside
        for frame in reversed(stack.frames)
        if not frame.location.package
        for block in frame.facts.blocks
        if block.kind in LOOPS and (frame.location.short, block.line) not in shared
    )
    if (loop := next(loops, None)) is None:
        return ()
    frame, block = loop
    ways = list(_ways_out(frame, is_counted=block.kind is not BlockKind.FOR))
    likely = f"It left the loop at {frame.location.short}:{block.line} before the others: "
    likely += ", or ".join(why for why, _ in ways) + "."
    todo = " ".join(dict.fromkeys(fix for _, fix in ways))
    return (Advice(likely=_literal(likely), next=_literal(todo)),)


def _ways_out(frame: Frame, *, is_counted: bool) -> Iterator[tuple[str, str]]:
    """Yield each way in which a rank may have left the loop, with what to do about it."""
    for block in frame.facts.loop_exits[:2]:
        quoted = f"{frame.quote(block)} on line {block.line}"
        if block.kind is BlockKind.EXCEPT:
            yield (
                f"{quoted} swallowed an exception",
                "Let an exception end the rank: raise it again.",
            )
        else:
            fix = "Decide to stop on all ranks together: all_reduce the condition first."
            yield f"it stopped early, since {quoted} was true on this rank alone", fix
    if not is_counted:
        yield "it has fewer batches", EVEN_OUT
    elif not frame.facts.loop_exits:
        yield "its count of steps is lower", "Give every rank the same number of steps."


def _literal(text: str) -> str:
    """Escape the braces that the job's source may have, since advice is a template."""
    return text.replace("{", "{{").replace("}", "}}")
