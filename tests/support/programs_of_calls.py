"""Turns lists of collectives, one for each rank, into the evidence of the job that runs them.

Calls pair up by their order in a group, and a collective completes once every member has reached
it with the same operation and size. That is a model of gloo and NCCL, and not a measurement.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from hangwatch_coordinator.model import records
from support.evidence import ITEM, NOW, exited, job, library, own, own_at, rank, stack

_RING = 2000


@dataclass(frozen=True)
class Op:
    """One collective in a rank's program."""

    members: tuple[int, ...]
    line: int
    operation: str = "all_reduce"
    elements: int = 64
    headers: tuple[str, ...] = ()
    step: int = 0
    thread: str = ""
    group: str = ""
    """Tells groups with the same members apart."""
    is_subgroup: bool = False

    @property
    def site(self):
        return _site(self.operation, self.line, self.headers, self.is_subgroup)


@cache
def _site(operation, line, headers, is_subgroup):
    text = f"dist.{operation}(x{', group=part' * is_subgroup})"
    frame = own(line, text, *headers)
    if headers and headers[0].startswith("for"):  # One loop, whichever of its lines this is.
        frame = own_at([(5, headers[0]), *frame.source[1:]])
    return stack(library("torch/distributed/distributed_c10d.py", operation), frame)


def run(programs, frozen=()):
    """How many calls each rank finishes. Those at the (rank, position)s in `frozen` never do."""
    done, has_moved = [0] * len(programs), True

    def current(number):
        position = done[number]
        is_free = position < len(programs[number]) and (number, position) not in frozen
        return programs[number][position] if is_free else None

    def signature(op):
        return op and (op.members, op.group, op.operation, op.elements)

    while has_moved:
        has_moved = False
        for number in range(len(programs)):
            while (op := current(number)) and all(
                signature(current(member)) == signature(op) for member in op.members
            ):
                has_moved = True
                for member in op.members:
                    done[member] += 1
    return done


def record_of(program, finished, issued, groups, backend="gloo", **fields):
    """`groups` are the (members, tag) of all that the rank is in."""
    kinds, calls, sequences, counts = {}, [], [], Counter()
    for op in program[:issued]:
        index = groups.index((op.members, op.group))
        counts[index] += 1
        size = (0, "") if op.operation == "barrier" else (op.elements, "float")
        call = records.Call(index, op.operation, *size, op.site, op.thread)
        calls.append(kinds.setdefault(call, len(kinds)))
        sequences.append(counts[index])
    cut = max(0, issued - _RING)
    history = records.CallHistory(tuple(kinds), tuple(calls[cut:]), tuple(sequences[cut:]))
    described = tuple(
        records.Group(
            f"{tag}{'-'.join(map(str, members))}" if at else "0",
            tuple(value for member in members for value in (member, 1, 1)),
            backend=backend,
            on_stream=backend != "gloo",
        )
        for at, (members, tag) in enumerate(groups)
    )
    return records.Record(described, history, range(finished - cut, issued - cut), **fields)


def groups_of(programs, number):
    """The default group comes first."""
    everyone = tuple(range(len(programs))), ""
    used = {(op.members, op.group) for program in programs for op in program}
    return [everyone, *sorted(each for each in used - {everyone} if number in each[0])]


def stuck_job(programs, still_s=10, *, frozen=(), run_ahead=0, unrecorded=(), counts_steps=False):
    """With `run_ahead`, it is on NCCL: the host issues so many more calls, and then waits."""
    ranks = []
    for number, (program, done) in enumerate(zip(programs, run(programs, frozen), strict=True)):
        if done == len(program):
            ranks.append(exited(0, still_s))
            continue
        issued = min(len(program), done + 1 + run_ahead)
        where, on = (ITEM, "spinning") if run_ahead else (program[done].site, None)
        step = program[issued - 1].step if counts_steps else None
        ranks.append(rank(where, still_s, on=on, step=step))
        if number not in unrecorded:
            groups, backend = groups_of(programs, number), "nccl" if run_ahead else "gloo"
            ranks[-1].record = record_of(program, done, issued, groups, backend)
            unfinished = issued - done if run_ahead else 0
            ranks[-1].call_counts = records.CallCounts(NOW, NOW - still_s, unfinished=unfinished)
            ranks[-1].has_probe = True
    return job(*ranks)


def loop(ops, steps):
    return [replace(op, step=step) for step in range(steps) for op in ops]
