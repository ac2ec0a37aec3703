"""The probe reads a loop's step by itself, wherever the loop keeps it."""

import os
import sys
import textwrap

import pytest

from hangwatch_agent.probe import descriptors
from hangwatch_agent.probe.client import Question
from hangwatch_proto.counter_names import counts_even_unchanged, is_named_step
from support.probes import TORCH_TABLES, link_to, outcome, probed, resume
from support.programs import running, until

WAITS = 'print("ready"); input()'
LOOPS = {
    ("train", "step"): f"""
        def train():
            for step in range(1000, 9000): {WAITS}
        train()
    """,
    ("<module>", "step"): f"for step in range(1000, 9000): {WAITS}",
    ("with_closure", "iteration"): f"""
        def with_closure(iteration):
            log = lambda: iteration
            while True: {WAITS}; iteration += 1
        with_closure(1000)
    """,
    ("batches", "i"): """
        def batches():
            for i in range(1000, 9000): yield input(print("ready") or "")
        list(batches())
    """,
}


def follow(child):
    link = link_to(child.pid)
    link.follow()
    return link


def values_of(link):
    return {(step.function, step.name): step.value for step in link.facts.steps}


@pytest.mark.parametrize(("key", "source"), LOOPS.items(), ids=[key[0] for key in LOOPS])
def test_a_step_is_told_unasked_with_the_moment_of_its_change(python, start, key, source):
    child = start("pass\n" + textwrap.dedent(source), python=python, env=probed())
    link = follow(child)
    until(lambda: values_of(link) == {key: 1000})
    (first,) = link.facts.steps
    resume(child)
    until(lambda: values_of(link) == {key: 1001})
    (second,) = link.facts.steps
    assert first.changed_at == 0 < first.read_at <= second.changed_at <= second.read_at


def test_a_local_of_any_name_is_told_once_it_has_risen_and_no_other(python, start):
    source = """
        import time
        def train(pin=1234, max_step=9000):
            print("ready")
            for n in range(max_step): time.sleep(0.01)
        train()
    """
    link = follow(start(source, python=python, env=probed()))
    assert list(until(lambda: values_of(link))) == [("train", "n")]


def test_the_step_of_a_fast_loop_is_never_a_torn_value(python, start):
    source = """
        pass
        def train():
            print("ready")
            for step in range(10**6, 10**12):
                other = -step, -step - 1, step * 10**6
        train()
    """
    link, seen = follow(start(source, python=python, env=probed())), []
    link.sample_fast(20)
    until(
        lambda: link.ask(Question.PROGRESS) or seen.extend(link.facts.steps) or len(set(seen)) > 50
    )
    values = [step.value for step in seen]
    assert values == sorted(values)


def test_an_address_in_the_place_of_a_step_is_not_told(python, start):
    source = f"""
        pass
        def train():
            step, epoch = id(object()), 7
            {WAITS}
        train()
    """
    link = follow(start(source, python=python, env=probed()))
    until(lambda: link.ask(Question.PROGRESS) or link.facts.steps)
    assert values_of(link) == {("train", "epoch"): 7}


def test_an_integer_that_has_been_freed_is_not_read(python, start):
    source = """
        pass
        from hangwatch_probe.local_values import LocalsReader
        reader, numbers = LocalsReader(), list(range(10**6, 10**6 + 2000))
        addresses = list(map(id, numbers))[::2]
        before = set(map(reader.integer, addresses))
        del numbers[::2]
        print(len(before), len(before.intersection(map(reader.integer, addresses))))
    """
    assert start(source, python=python, env=probed()).said.split() == ["1000", "0"]


def test_the_last_step_of_a_script_is_known_after_its_exit(python, start):
    child = start(f"step = 0; {WAITS}; step = 500", python=python, env=probed())
    link = follow(child)
    until(lambda: link.facts.steps)
    child.communicate("\n")
    link.read_exit_file()
    assert values_of(link) == {("<module>", "step"): 500}


def test_the_last_step_of_a_long_run_is_known_though_its_exit_file_is_seldom_written(start):
    source = f"""
        import sys
        sys.modules["hangwatch_probe.progress"]._SETTLED_AFTER_S = -1e6
        for step in range(3): {WAITS}
    """
    child = start(source, env=probed())
    link, exit_file = follow(child), descriptors.open_exit_file(child.pid)
    for step in range(3):
        until(lambda step=step: values_of(link) == {("<module>", "step"): step})
        written = os.pread(exit_file, 100, 0)
        resume(child)
    child.wait()
    assert b'"step",2,' not in written and b'"step",2,' in os.pread(exit_file, 100, 0)
    os.close(exit_file)


def test_a_killed_rank_leaves_the_step_of_its_last_sample_though_no_message_has_told_it(start):
    child = start("pass\n" + textwrap.dedent(LOOPS["train", "step"]), env=probed())
    link = link_to(child.pid)
    with descriptors.connect(child.pid) as other_agent:
        other_agent.send(Question.FOLLOW.value)
        exit_file = descriptors.open_exit_file(child.pid)
        until(lambda: resume(child) or b"step" in os.pread(exit_file, 100, 0))
        os.close(exit_file)
        child.kill()
        child.wait()
    assert not link.facts.steps
    link.read_exit_file()
    assert values_of(link)["train", "step"] > 1000


def test_a_script_in_a_folder_named_torch_has_steps(tmp_path):
    (tmp_path / "torch").mkdir()
    source = "pass\n" + textwrap.dedent(LOOPS["train", "step"])
    with running(tmp_path / "torch/train.py", source, env=probed()) as child:
        link = follow(child)
        assert until(lambda: values_of(link)) == {("train", "step"): 1000}


def test_a_function_that_is_defined_anew_is_followed_anew(python, start):
    source = f"""
        kept = []
        for values in "1000, 0", "0, 2000":
            exec('def train(other, step): {WAITS}' if kept else 'def train(step, other): {WAITS}')
            kept.append(train)
            train(*eval(values))
    """
    child = start(source, python=python, env=probed())
    link = follow(child)
    until(lambda: values_of(link) == {("train", "step"): 1000})
    resume(child)
    until(lambda: values_of(link) == {("train", "step"): 2000})


def test_rising_integers_do_not_crowd_out_a_step_or_give_away_an_argument(start):
    source = """
        import time
        def train(step): time.sleep(0.05)
        def main(account, seconds):
            a = b = c = d = e = f = g = 0
            while a < 20 * seconds:
                a = b = c = d = e = f = g = a + 1
                global steps_seen; steps_seen = a
                train(a)
        print("ready")
        warmup_steps = 77
        main(1000, 1.5); main(5000, 99)
    """
    link, names = follow(start(source, env=probed())), set()
    until(lambda: names.update(values_of(link)) or values_of(link).get(("main", "a"), 0) > 80)
    assert {("train", "step"), ("<module>", "steps_seen")} <= set(values_of(link))
    assert not names & {("main", "account"), ("<module>", "warmup_steps")}


def test_the_probe_follows_the_names_that_agent_and_coordinator_take_for_steps():
    stems = "step steps iter iteration iter_num it epoch i idx index batch_idx batch_id batch_no"
    stems += " batch_i batch_num step_count step_id step_num steps_done step_size steps_per_epoch"
    names = [f"{prefix}{stem}" for prefix in ("", "global_", "max_") for stem in stems.split()]
    source = f"""
        from hangwatch_probe import steps
        for name in {names}: print(steps._is_named_like_a_step(name), steps._may_be_a_step(name))
    """
    lines = outcome(sys.executable, source, probed())[1].splitlines()
    for name, line in zip(names, lines, strict=True):
        is_told_at_once, is_followed = (word == "True" for word in line.split())
        assert is_told_at_once or not counts_even_unchanged(name), name
        assert is_followed or not is_named_step(name), name


@pytest.mark.parametrize(("stride", "is_halved"), [(0, True), (100, False)])
def test_a_settled_rank_is_read_with_every_second_sample_unless_its_steps_are_quick(
    start, stride, is_halved
):
    source = f"""{TORCH_TABLES}
progress = sys.modules["hangwatch_probe.progress"]
progress._SETTLED_AFTER_S, progress._SAMPLE_GAP_SHARE, progress._STEADY_MESSAGE_S = 0, 1e6, 1
step = 0
print("ready")
while True:
    group.sequence, step = group.sequence + 1, step + {stride}
    time.sleep(0.01)
"""
    facts = follow(start(source, env=probed())).facts
    until(lambda: facts.has_samples)
    before, _ = facts.counts.changes, facts.take_samples()
    until(lambda: facts.counts.changes >= before + 8 and facts.has_samples)
    assert (len(facts.take_samples()) > 1.4 * (facts.counts.changes - before)) == is_halved
