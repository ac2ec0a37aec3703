"""The advice for a rank that left a loop early follows from that loop's source."""

import pytest

from hangwatch_proto.frames.statements import read_header
from support.evidence import BACKWARD, BARRIER, job, own, rank, stack, words


@pytest.mark.parametrize(
    ("header", "exits", "likely", "is_about_the_sampler"),
    [
        ("for batch in loader:", (), "it has fewer batches.", True),
        ("for step in range(steps):", (), "its count of steps is lower.", False),
        ("while True:", ((33, "if best < {0}:"),), "`if best < {0}` on line 33 was true", False),
        ("for i in range(9):", ((35, "except OSError:"),), "line 35 swallowed an exception", False),
    ],
)
def test_only_the_ways_out_that_the_loop_has_are_offered(
    header, exits, likely, is_about_the_sampler
):
    blocks = tuple(read_header(*each).block for each in exits)
    line = own(30, "loss.backward()", header, loop_exits=blocks)._replace(exit_source=exits)
    inside = stack(*BACKWARD.frames[:2], line)
    said = words(job(rank(inside), rank(inside), rank(BARRIER)))
    assert said.likely[0].startswith("It left the loop at train.py:29") and likely in said.likely[0]
    assert ("DistributedSampler" in said.next[0]) == is_about_the_sampler
