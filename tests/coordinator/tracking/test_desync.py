"""Simulated programs leave marks and records, from which a desync is found and nothing else."""

import ast
import random
import re
from dataclasses import replace

import pytest

from hangwatch_agent.stacks.parsing import Tree
from hangwatch_agent.stacks.source_facts import read_line
from hangwatch_coordinator.explain.findings import explain
from hangwatch_coordinator.incidents.life_cycle import JobIncidents
from hangwatch_coordinator.incidents.state import Owner
from hangwatch_coordinator.model.records import Call, CallCounts, CallHistory, Group, Marks, Record
from hangwatch_coordinator.render.html import incident_page
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.text import incident_lines
from hangwatch_coordinator.tracking.desync import DesyncWatch
from hangwatch_proto.frames.facts import Block, BlockKind, object_id
from support.cluster import verdict
from support.evidence import (
    BARRIER,
    GUARDED,
    NOW,
    PLAIN,
    collective,
    installed,
    job,
    judge,
    library,
    own,
    own_at,
    rank,
    stack,
)

FAULT = 300
LOSS, TOKENS, EXTRA = (
    Call(0, "all_reduce", 1, site=collective("all_reduce", n)) for n in (5, 6, 7)
)
GRADIENTS = replace(EXTRA, elements=1 << 20)
JOINED = replace(LOSS, site=stack(installed("torch/distributed/algorithms/join.py", "__exit__")))
WRAPPING = Call(
    0, "broadcast", 1 << 20, site=stack(library("torch/nn/parallel/distributed.py", "__init__"))
)
CONTINUE = Block(BlockKind.IF, 9)
FORWARD = stack(own(12, "loss = model.module(batch)"))


class Run:
    """A job of 20 steps a second. `program(rank, step)` gives the calls of a step."""

    def __init__(self, program, ranks=3, seconds=60, *, unwrapped=False, bypass=None, noise=0.05):
        self.requests, self.suspicion, self._size = [], None, ranks
        self._calls, self._bypass = [[WRAPPING] for _ in range(ranks)], bypass
        watch, chance, asked = DesyncWatch(), random.Random(1), ()
        marks = [[] for _ in range(ranks)]
        for step in range(20 * seconds):
            at = NOW - seconds + step / 20
            for number, calls in enumerate(self._calls):
                if chance.random() < 0.25:
                    marks[number].append((step, len(calls) + (chance.random() < noise), at))
                calls += program(number, step)
            if step % 60 == 59:
                evidence = self.running(step)
                for each, taken in zip(evidence.ranks, marks, strict=True):
                    each.call_counts = CallCounts(NOW, NOW, trains_unwrapped=unwrapped)
                    each.marks = self._marks(taken)
                    each.running_record = self._record(each.rank) if each.rank in asked else None
                if asked := watch.follow(replace(judge(evidence), now=at)):
                    self.requests.append((step / 20, list(asked)))
        self.suspicion = watch.proven
        self.finding = judge(self.running(step)).desync

    def running(self, step):
        ranks = (rank(PLAIN, 0, step=step, main={"busy": True}) for _ in range(self._size))
        return replace(job(*ranks), suspicion=self.suspicion)

    @property
    def words(self):
        words = explain(self.finding, self.running(0))
        return " ".join([words.summary, *words.observed, *words.likely, *words.next])

    def _marks(self, taken):
        steps, issued, moments = zip(*taken[-32:], strict=True)
        ages_ms = [round(1000 * (moments[-1] - at)) for at in moments]
        return Marks(steps, issued, ages_ms, moments[-1], {"step": steps[-1]}, len(taken))

    def _record(self, number):
        calls = self._calls[number]
        kinds, kept = tuple(dict.fromkeys(calls)), calls[-2000:]
        sequences = tuple(range(len(calls) - len(kept) + 1, len(calls) + 1))
        history = CallHistory(kinds, tuple(map(kinds.index, kept)), sequences)
        groups = (Group("0", (0, self._size, 1)),)
        return Record(groups, history, issued=len(calls), bypass=self._bypass)


def once(usual, odd, *ranks):
    return lambda number, step: odd if number in ranks and step == FAULT else usual


@pytest.mark.parametrize(
    ("program", "size", "blamed", "line", "word", "confidence"),
    [
        (once([LOSS], [LOSS, EXTRA], 1), 3, [1], 7, "an extra", "certain"),
        (once([LOSS], [LOSS, EXTRA], 0), 8, [0], 7, "an extra", "certain"),
        (once([LOSS], [LOSS, EXTRA], 0), 2, [0], 7, "an extra", "likely"),
        (once([LOSS], [LOSS, EXTRA], 0, 1), 3, [0, 1], 7, "an extra", "certain"),
        (once([LOSS, TOKENS], [LOSS], 2), 3, [2], 6, "left out", "certain"),
        (once([LOSS, TOKENS], [TOKENS], 1, 2, 3), 4, [1, 2, 3], 5, "left out", "likely"),
        (once([LOSS, TOKENS], [LOSS, TOKENS, EXTRA], 5), 8, [5], 7, "an extra", "certain"),
    ],
)
def test_an_odd_call_is_found_with_its_rank_line_and_step(
    program, size, blamed, line, word, confidence
):
    run = Run(program, size)
    ((asked_at, asked),) = run.requests
    assert FAULT / 20 + 8 <= asked_at <= FAULT / 20 + 30 and len(asked) == min(3, size)
    assert (run.finding.blamed, run.finding.origin.frame.line) == (blamed, line)
    assert run.finding.confidence == confidence and word in run.words
    assert abs(run.finding.step - FAULT) <= 1
    assert run.finding.since == pytest.approx(NOW - 60 + FAULT / 20, abs=0.2)


def test_a_call_in_an_else_is_no_alternative_to_one_before_the_if():
    def call(*source):
        inner = library("torch/distributed/distributed_c10d.py", "all_reduce")
        return replace(LOSS, site=stack(inner, own_at([(1, "for batch in loader:"), *source])))

    first = call((2, "    dist.all_reduce(loss)"))
    second = call((3, "    if is_empty:"), (5, "    else:"), (6, "        dist.all_reduce(tokens)"))
    assert Run(once([first, second], [first], 1)).finding.origin.frame.line == 6


def test_a_record_that_has_lost_the_origin_blames_nobody_and_dates_it_no_later_than_it_was():
    usual = [LOSS] * 39 + [TOKENS]
    run = Run(once(usual, [EXTRA, *usual], 1), seconds=40)
    assert (run.finding.blamed, run.finding.origin) == ([], None)
    assert run.finding.confidence == "undecided" and "do not show where this began" in run.words
    assert FAULT - 60 <= run.finding.step <= FAULT


@pytest.mark.parametrize("period", [4, 10, 20, 40])
@pytest.mark.parametrize("odd", [[], [LOSS, LOSS]], ids=["skipped", "repeated"])
def test_a_call_for_the_log_shows_a_desync_later_and_is_not_blamed_for_it(odd, period):
    steps = once([LOSS], odd, 1)
    run = Run(lambda number, step: steps(number, step) + [TOKENS] * (step % period == 1))
    assert run.finding.blamed in ([1], []) and run.finding.step <= FAULT + 3
    assert not run.finding.origin or run.finding.origin.frame.line == 5


@pytest.mark.parametrize(
    "program",
    [
        lambda number, step: [LOSS, TOKENS],
        lambda number, step: [GRADIENTS] * (step % 16 == 0),
        lambda number, step: [EXTRA if number == step % 3 else LOSS],
        lambda number, step: [LOSS] * (1 + number),
        once([LOSS], [EXTRA], 1),
    ],
    ids=["steady", "accumulates", "takes turns", "stages", "dummy call"],
)
def test_a_healthy_job_is_never_asked_for_a_record(program):
    assert not Run(program, seconds=600).requests


@pytest.mark.parametrize(
    "program",
    [
        once([LOSS, TOKENS], [], 1),
        lambda number, step: [] if (number, step) == (1, FAULT) else [(LOSS, EXTRA)[number == 0]],
        lambda n, step: (
            [] if (n, step) == (1, FAULT) else [EXTRA if (n, step) == (1, 420) else LOSS]
        ),
        lambda n, step: (
            [] if (n, step) == (1, FAULT) else [JOINED if n == 1 and step > FAULT else LOSS]
        ),
    ],
    ids=["drops a batch", "has its own line", "makes a dummy call later", "has joined"],
)
def test_a_rank_that_only_counts_differently_is_read_once_and_raises_nothing(program):
    run = Run(program, seconds=400)
    assert len(run.requests) == 1 and run.finding is None


def backward(bound="step", skips=(CONTINUE,)):
    """The reduction of gradients, in a loop that ends by a variable and has a `continue`."""
    facts = {"skips": skips, "loop_bounds": (object_id(bound),)}
    caller = own(11, "loss.backward()", "for step in range(steps):", **facts)
    return replace(GRADIENTS, site=stack(library("torch/_tensor.py", "backward"), caller))


@pytest.mark.parametrize(("size", "skipping"), [(2, [0]), (2, [1]), (8, [5]), (3, [0, 2])])
@pytest.mark.parametrize("others", [[], [LOSS]])
def test_a_skipped_step_is_found_where_it_counts_towards_the_loops_end(size, skipping, others):
    run = Run(once([backward(), *others], [], *skipping), size)
    assert (run.finding.blamed, run.finding.origin.frame.line) == (skipping, 11)
    assert run.finding.confidence == "likely" and "skipped backward" in run.words
    assert FAULT - 60 <= run.finding.step <= FAULT <= run.finding.last_step


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ([backward()] * 40, [], "do not show where this began"),
        ([backward()] * 40, [EXTRA] + [backward()] * 40, "do not show where this began"),
        ([backward(skips=())], [backward(skips=())] * 2, "no way to skip"),
    ],
    ids=["an old skip", "an old extra call", "a repeated call"],
)
def test_shifted_steps_blame_nobody_unless_only_a_skip_explains_them(usual, odd, words):
    run = Run(once(usual, odd, 1), seconds=40)
    assert (run.finding.blamed, run.finding.origin) == ([], None) and words in run.words


@pytest.mark.parametrize(
    "program",
    [
        once([backward(bound="updates")], [], 1),
        once([JOINED, backward()], [], 1),
        lambda number, step: (
            [backward(skips=(CONTINUE._replace(checks_rank=True),))] * (step % 400 == 180 * number)
        ),
    ],
    ids=["ends by its updates", "under Join", "shares out a stream"],
)
def test_a_skipped_batch_that_leaves_the_ranks_even_raises_nothing(program):
    run = Run(program, seconds=100)
    assert run.requests and run.finding is None


def calls_of(source):
    """The calls of some source, by the names of their arguments, with the facts that it shows."""
    lines, inner = (
        source.splitlines(),
        library("torch/distributed/distributed_c10d.py", "all_reduce"),
    )
    tree, calls = Tree(ast.parse(source), lines, is_whole=True), {}
    for number, text in enumerate(lines, 1):
        if found := re.search(r"all_reduce\((\w+)\)", text):
            frame = own(number, text)._replace(facts=read_line(tree, number, text).facts)
            calls[found[1]] = replace(LOSS, site=stack(inner, frame))
    return calls


DROPS = """
for batch in loader:
    if is_bad(batch):
        dist.all_reduce(dummy)
        continue
    dist.all_reduce(loss)
    step += 1
"""
CATCHES = """
for batch in loader:
    try:
        dist.all_reduce(loss)
        step += 1
    except ValueError:
        dist.all_reduce(dummy)
"""
DROPS_BY_A_FLAG = """
for batch in loader:
    if is_bad:
        dist.all_reduce(dummy)
    if not is_bad:
        dist.all_reduce(loss)
        step += 1
"""
ADDS_IN_AN_ELSE = """
for batch in loader:
    if is_bad(batch):
        continue
    else:
        dist.all_reduce(dummy)
    dist.all_reduce(loss)
    step += 1
"""


def with_a_dummy(source, size=3, number=1):
    """A run in which one rank makes the dummy call, and then the usual one in the same step."""
    calls = calls_of(source)
    return Run(once([calls["loss"]], [calls["dummy"], calls["loss"]], number), size)


@pytest.mark.parametrize("source", [DROPS, CATCHES], ids=["continue", "except"])
@pytest.mark.parametrize(("size", "number"), [(2, 0), (2, 1), (8, 5)])
def test_a_dummy_call_in_a_branch_that_skips_the_usual_one_raises_nothing(source, size, number):
    run = with_a_dummy(source, size, number)
    assert run.requests and run.finding is None


@pytest.mark.parametrize(
    "source",
    [
        DROPS_BY_A_FLAG,
        ADDS_IN_AN_ELSE,
        DROPS.replace("for batch in loader", "while step < steps"),
        DROPS + "    if step == steps:\n        break\n",
    ],
    ids=["by a flag", "in an else", "ends by its step", "breaks by its step"],
)
def test_a_call_that_may_be_a_dummy_is_not_certain_and_the_report_says_so(source):
    run = with_a_dummy(source)
    assert (run.finding.blamed, run.finding.confidence) == ([1], "likely")
    assert "not certain: a dummy call" in run.words


def test_a_call_is_no_dummy_where_every_round_of_the_loop_is_a_step():
    run = with_a_dummy(CATCHES.replace("for batch in loader", "for step in range(steps)"))
    assert (run.finding.confidence, "dummy call" in run.words) == ("certain", False)


def test_one_dummy_call_for_a_step_of_two_calls_is_a_desync():
    calls = calls_of(DROPS + "    dist.all_reduce(tokens)\n")
    usual = [calls["loss"], calls["tokens"]]
    run = Run(once(usual, [calls["dummy"], *usual], 1))
    assert run.finding.blamed == [1] and "dummy call" not in run.words
    assert run.finding.origin.frame.line == 4


def test_ranks_that_count_their_own_micro_batches_raise_nothing():
    run = Run(lambda number, step: [GRADIENTS] * (step % 5 == (0 if number else 3)), seconds=600)
    assert len(run.requests) <= 2 and run.finding is None


def test_records_that_show_nothing_are_read_ever_more_rarely():
    run = Run(lambda number, step: [LOSS] * (number != 1 or step % 600 != 100), seconds=1200)
    first, second, third = (at for at, _ in run.requests)
    assert second - first >= 300 and third - second >= 600 and run.finding is None


def test_a_bypassed_wrapper_is_found_at_the_line_that_calls_the_model():
    run = Run(lambda number, step: [LOSS], unwrapped=True, bypass=FORWARD)
    assert (run.finding.cause, run.finding.blamed) == ("no_reduction", [0, 1, 2])
    assert run.finding.origin.frame.line == 12 and "first step" in run.words
    assert run.finding.confidence == "likely" and "not certain: local SGD" in run.words


@pytest.mark.parametrize(
    ("calls", "every", "bypass"),
    [([GRADIENTS], 1, FORWARD), ([GRADIENTS], 200, FORWARD), ([LOSS], 1, None)],
)
def test_gradients_or_weights_that_are_averaged_by_hand_raise_nothing(calls, every, bypass):
    run = Run(
        lambda _, step: calls * (step % every == 0), seconds=400, unwrapped=True, bypass=bypass
    )
    assert len(run.requests) == 1 and run.finding is None


def test_a_desync_leaves_the_job_running_and_becomes_its_deadlock():
    run, events = Run(once([LOSS], [LOSS, EXTRA], 1)), []
    incidents = JobIncidents(lambda *event: events.append(event[:2]), Owner("host", 1))
    running = judge(run.running(1200))
    hung = job(rank(BARRIER), rank(GUARDED), rank(BARRIER))
    for diagnosis in (running, running, judge(replace(hung, suspicion=run.suspicion)), running):
        incidents.follow(diagnosis)
    (_, desync), (change, deadlock) = events
    assert running.state == "running" and running.fault is None
    assert verdict(desync) == ("desync", "divergent_call", [1])
    assert "not to be trusted from" in plain(incident_lines(desync))
    assert "not to be trusted from" in incident_page(desync)
    assert (change, deadlock["id"], deadlock["kind"]) == ("revised", desync["id"], "deadlock")
    assert deadlock["untrusted_from_step"] == desync["untrusted_from_step"] == run.finding.step
    assert desync["summary"] in deadlock["observed"][-1]
