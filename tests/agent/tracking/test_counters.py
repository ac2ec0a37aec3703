"""What the locals of successive samples say about progress."""

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.probe.facts import Step
from hangwatch_agent.stacks.source import Frame
from hangwatch_agent.tracking.processes.counters import Counters

STACK = (Frame("train.py", 5, "train", loop_variables=frozenset({"prompt"})),)


def sample(integers=None, **texts):
    hashes = {name: hash(text) for name, text in texts.items()}
    return [RawFrame("train.py", 5, "train", integers or {}, {}, hashes)]


def test_only_a_new_item_of_a_loop_is_progress():
    counters = Counters()
    seen = [("a", "x"), ("b", "x"), ("b", "y"), ("a", "z"), ("c", "z")]
    news = [counters.meets_new_item(sample(prompt=p, error=e), STACK) for p, e in seen]
    assert news == [True, True, False, False, True]


def test_a_change_seen_late_is_dated_to_when_the_thread_last_ran_and_constants_stay_here():
    counters = Counters()
    counters.update(sample({"step": 7, "pin": 4711}), STACK, at=100)
    counters.update(sample({"step": 9, "pin": 4711}), STACK, at=108)
    counters.backdate(ran_at=101)
    assert [(c.name, c.value, c.changed_at) for c in counters.worth_sending()] == [("step", 9, 101)]


def test_a_step_counter_does_not_stand_still_during_a_suspension():
    counters = Counters()
    counters.update(sample({"step": 7}), STACK, at=100)
    counters.update(sample({"step": 8}), STACK, at=101)
    counters.discount(600, until=705)
    assert counters.changed_at == 701


def test_counters_that_rose_are_sent_before_those_that_only_have_the_name():
    counters, names = Counters(), {f"a{n}_idx": 0 for n in range(20)}
    for seen in (1, 2, 3):
        counters.update(sample({**names, "seen": seen, "max_step": 9}), STACK, at=100 + seen)
    assert [counter.name for counter in counters.worth_sending()] == ["seen", *list(names)[:11]]


def test_a_trainers_step_is_sent_first_even_before_it_has_risen():
    counters = Counters()
    for value in (0, 1, 2):
        counters.update(sample({f"n{n}": value for n in range(20)}), STACK, at=100 + value)
    counters.take_steps([Step("<trainer>", "global_step", 0, 0, 103)], STACK)
    first = counters.worth_sending()[0]
    assert (first.function, first.name) == ("<trainer>", "global_step")


def test_a_step_that_both_sources_read_is_one_counter_with_the_newest_reading():
    counters = Counters()
    counters.update(sample({"step": 7}), STACK, at=100)
    assert counters.take_steps([Step("train", "step", 9, 101.5, 102)], STACK) == 101.5
    counters.update(sample({"step": 8}), STACK, at=101)
    counters.backdate(ran_at=100)
    (step,) = counters.worth_sending()
    assert (step.value, step.changed_at, step.read_at, step.rose) == (9, 101.5, 102, True)


def test_a_step_that_stands_keeps_its_change_and_shows_that_it_was_read_again():
    counters = Counters()
    for value, changed_at, read_at in [(7, 0, 100), (8, 101, 102), (8, 101, 110)]:
        counters.take_steps([Step("train", "step", value, changed_at, read_at)], STACK)
    assert [(c.changed_at, c.read_at) for c in counters.worth_sending()] == [(101, 110)]


def test_the_probes_step_is_sent_whatever_its_name_once_it_rises():
    counters = Counters()
    for value, at in [(7, 100), (9, 101), (498, 200)]:
        counters.take_steps([Step("train", "n", value, at, at)], STACK)
    assert [(c.name, c.value) for c in counters.worth_sending()] == [("n", 498)]


def test_settings_and_the_constant_arguments_of_two_calls_stay_here():
    counters, settings = Counters(), {"steps": 9, "warmup_steps": 9, "step_size": 9}
    for at, account in enumerate([1000, 1000, 5000, 5000]):
        integers = {**settings, "account": account, "step_count": 3, "completed_steps": at // 3}
        counters.update(sample(integers), STACK, at=100 + at)
    assert [each.name for each in counters.worth_sending()] == ["completed_steps", "step_count"]
