"""What the time at a line goes to."""

import pytest

from hangwatch_agent.base.frames import Place
from hangwatch_agent.stacks import place_uses
from hangwatch_agent.stacks.place_uses import PlaceUses
from hangwatch_agent.stacks.time_use import Use

TORCH = "/env/site-packages/torch"


@pytest.mark.parametrize(
    ("file", "function", "text", "use"),
    [
        ("train.py", "step", "loss = model(batch)", Use.WORK),
        ("train.py", "step", "total += loss.item()", Use.SYNC),
        ("train.py", "step", "batch = batch.to(self.device)", Use.SYNC),
        ("train.py", "step", "batch = batch.to(torch.half)", Use.WORK),
        ("train.py", "step", "total = comm.Allreduce(loss.item())", Use.COLLECTIVE),
        ("train.py", "step", "x.to(f(work.wait()), device)", Use.COLLECTIVE),
        (f"{TORCH}/distributed/distributed_c10d.py", "barrier", "", Use.COLLECTIVE),
        (f"{TORCH}/autograd/graph.py", "_engine_run_backward", "return run(", Use.SYNC),
    ],
)
def test_the_frame_or_the_text_of_its_line_tells(file, function, text, use):
    assert PlaceUses().of(Place(file, 2, function), lambda _: ["work.wait()", text]) is use


def test_a_file_is_read_once_unless_that_fails(monkeypatch):
    monkeypatch.setattr(place_uses, "_RETRY_S", -1)
    uses, readings = PlaceUses(), [["x = 1", "x.item()"], []]
    found = [uses.of(Place("a.py", line, "f"), lambda _: readings.pop()) for line in (2, 2, 1)]
    assert found == [Use.WORK, Use.SYNC, Use.WORK]
