"""The agent and the coordinator give one stack the same wait."""

import pytest

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.base.frames import Place
from hangwatch_agent.stacks.packages import PackageFinder
from hangwatch_agent.stacks.sampled_waits import SampledWaits
from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_proto.frames.waits import Wait
from support.evidence import library, own, stack

C10D = "torch/distributed/distributed_c10d.py"
NO_PROCESS = 0


def sampled_waits(read_file):
    return SampledWaits(read_file, PackageFinder(ReaderPool()))


@pytest.mark.parametrize(
    ("inner", "text", "wait"),
    [
        ([], "loss = model(batch)", Wait.NONE),
        ([], "total += loss.item()", Wait.DEVICE),
        ([], "batch = batch.to(self.device)", Wait.DEVICE),
        ([], 'batch = batch.to("cuda")', Wait.DEVICE),
        ([], "batch = batch.to(torch.half)", Wait.NONE),
        ([], "work.wait()", Wait.COLLECTIVE),
        ([], "work.wait(timeout)", Wait.COLLECTIVE),
        ([], "total = comm.Allreduce(loss.item())", Wait.COLLECTIVE),
        ([], "x.to(f(work.wait()), device)", Wait.COLLECTIVE),
        ([], "dist.all_reduce(x); time.sleep(delay)", Wait.SLEEP),
        ([], "dist.all_reduce(a @ b)", Wait.NONE),
        ([], "dist.all_reduce(x, async_op=True).wait()", Wait.COLLECTIVE),
        ([], 'print("then call work.wait()")  # or x.item()', Wait.NONE),
        ([(C10D, "all_reduce")], "dist.all_reduce(x); time.sleep(delay)", Wait.COLLECTIVE),
        ([("torch/autograd/graph.py", "_engine_run_backward")], "loss.backward()", Wait.BACKWARD),
        ([("torch/_tensor.py", "__format__")], 'print(f"{loss}")', Wait.DEVICE),
        ([("threading.py", "wait"), ("queue.py", "get")], "ready.get()", Wait.QUEUE),
    ],
)
def test_the_frames_tell_or_else_the_innermost_line(inner, text, wait):
    where = stack(*(library(*each) for each in inner), own(2, text))
    places = [Place(frame.file, frame.line, frame.function) for frame in where.frames]
    waits = sampled_waits(lambda pid, file: f"other.wait()\n    {text}\n".encode())
    assert waits.of(NO_PROCESS, places) is meaning_of(where).wait is wait


def test_a_file_is_read_once_unless_that_fails():
    readings = [b"x = 1\nx.item()", None]
    waits = sampled_waits(lambda pid, file: readings.pop())
    found = [waits.of(NO_PROCESS, [Place("a.py", line, "f")]) for line in (2, 2, 1, 0, 9)]
    assert found == [Wait.NONE, Wait.DEVICE, Wait.NONE, Wait.NONE, Wait.NONE]
