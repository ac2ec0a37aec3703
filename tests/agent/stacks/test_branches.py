"""Whether another branch could make the call that the marked line makes."""

import pytest

from hangwatch_agent.stacks.branches import is_one_sided

GUARDED = "def train():\n    if rank == 1:\n        dist.barrier()  # here\n"
CASES = {
    "alone": (GUARDED + "    step()\n", True),
    "beside an unrelated condition": (GUARDED + "    if verbose:\n        print(loss)\n", True),
    "at module level": ("if rank == 1:\n    dist.barrier()  # here\nstep()\n", True),
    "under no condition": ("def train():\n    dist.barrier()  # here\n", False),
    "with an else": (GUARDED + "    else:\n        evaluate()\n", False),
    "in an else": ("if rank:\n    pass\nelse:\n    dist.barrier()  # here\n", False),
    "leaving early": (GUARDED + "        return\n    dist.barrier()\n", False),
    "taking turns": (GUARDED + "    load()\n    if rank != 1:\n        dist.barrier()\n", False),
    "on one line": (GUARDED + "    if rank != 1: wait_for_main()\n", False),
}


@pytest.mark.parametrize(("source", "expected"), CASES.values(), ids=CASES)
def test_a_line_is_one_sided_only_if_no_other_branch_could_match_it(source, expected):
    lines = source.splitlines()
    index = next(at for at, line in enumerate(lines) if line.endswith("# here"))
    assert is_one_sided(lines, index) is expected
