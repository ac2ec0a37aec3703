"""Which line is taken to have called `backward()`."""

import textwrap

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.stacks.backward_calls import backward_stack

SCRIPT = """\
def step(model):
    loss = model()
    loss.backward()
    loss.item()

def main():
    step(model)
    barrier()
"""
TWO_PASSES = "def step():\n    a.backward()\n    b.backward()\n    b.item()\n"


def own(line, function):
    return RawFrame("/srv/train.py", line, function, {}, {}, {})


def installed(path, function):
    return RawFrame(f"/env/site-packages/{path}", 1, function, {}, {}, {})


def lines_of(source, *stacks):
    marker, *callers = backward_stack(stacks, lambda _: textwrap.dedent(source).splitlines())
    assert marker.function == "backward"
    return [frame.line for frame in callers]


def test_a_host_that_has_run_on_in_the_same_function_gives_the_line_and_its_callers():
    assert lines_of(SCRIPT, [own(4, "step"), own(7, "main")]) == [3, 7]


def test_a_host_that_has_left_the_function_takes_the_callers_from_an_earlier_call():
    assert lines_of(SCRIPT, [own(8, "main")], [own(2, "step"), own(7, "main")]) == [3, 7]
    assert lines_of(SCRIPT, [own(8, "main")]) == [3]


def test_a_function_that_has_not_run_does_not_count_against_one_that_has():
    source = SCRIPT + "def attack():\n    loss.backward()\n"
    assert lines_of(source, [own(4, "step"), own(7, "main")]) == [3, 7]


def test_of_two_passes_none_is_guessed_unless_the_thread_is_in_one():
    assert lines_of(TWO_PASSES, [own(4, "step")]) == []
    inside = [installed("torch/autograd/graph.py", "_engine_run_backward"), own(2, "step")]
    assert lines_of(TWO_PASSES, inside) == [2]


def test_under_a_trainer_it_is_the_line_that_calls_the_trainer():
    stack = [own(2, "on_step"), installed("lightning/trainer.py", "fit"), own(1, "<module>")]
    assert lines_of("trainer.fit(model)\ndef saliency(): score.backward()\n", stack) == [1]


def test_a_file_that_does_not_parse_gives_no_line():
    assert lines_of("def step(:\n    loss.backward()\n", [own(2, "step")]) == []
