"""A job can say anything on the probe's socket."""

import copy
import json
from pathlib import Path
from unittest.mock import ANY

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangwatch_agent.probe.facts import ProbeFacts
from support.programs import seeded

ANSWER = json.loads((Path(__file__).parents[2] / "data/probe/torch-2.13.json").read_text())
RAISED = {"type": "E", "text": "why", "frames": [["train.py", 4, "fit"]]}
PLACE = ["train.py", 4, "fit"]
SAMPLES = {"known": [0, 0], "places": [PLACE], "stacks": [[0]], "taken": [[200, 0, 0]]}
SAMPLES |= {"thread": 0}
PROGRESS = {
    "now": 9000,
    "next_s": 3,
    "steps": [["fit", "step", 1, 8000, 9000]],
    "failures": {"locals (OSError)": False},
    "samples": SAMPLES,
    "dump": {"frames": [[PLACE, ["step", "integer", 1]]], "threads": [[77, 7, "main", [0]]]},
}


def told(*messages):
    """Each is a message, or a pair of a time and a message."""
    facts = ProbeFacts()
    for message in messages:
        now, fields = message if isinstance(message, tuple) else (5.0, message)
        facts.take(json.dumps(fields).encode(), now)
    return facts


def counts(issued, changes, still_s, paused_s=0.0):
    numbers = {"issued": issued, "finished": issued, "changes": changes}
    return {"counts": numbers | {"still_s": still_s, "paused_s": paused_s}}


def test_a_message_that_is_read_late_does_not_lengthen_a_standstill():
    facts = told((10.0, counts(7, 3, 0.5)), (19.0, counts(7, 3, 1.0)))
    assert (facts.counts.changed_at, facts.counts.read_at) == (9.5, 10.5)


def test_counts_that_were_never_seen_to_change_have_no_time_of_change():
    assert told(counts(7, 0, 2.0)).counts.changed_at == 0


def test_the_moments_of_steps_are_on_our_clock_though_a_message_is_read_late():
    late = {"now": 12_000, "steps": [["fit", "step", 2, 11_000, 12_000]]}
    assert told((109.0, PROGRESS), (130.0, late)).steps == (("fit", "step", 2, 111.0, 112.0),)


def test_older_steps_do_not_replace_newer_ones():
    older = {"now": 7000, "steps": [["fit", "step", 0, 0, 7000]]}
    assert told(PROGRESS, older).steps[0].value == 1


def test_a_probe_is_silent_once_a_promised_message_or_an_answer_is_overdue():
    facts = told((10.0, PROGRESS))
    assert [facts.is_silent(now) for now in (13.5, 14.5)] == [False, True]
    facts.expect_answer(11.0)
    assert [facts.is_silent(now) for now in (11.5, 12.5)] == [False, True]


def test_samples_that_build_on_a_lost_message_are_ignored():
    later = SAMPLES | {"known": [2, 2], "places": [], "stacks": []}
    assert len(told(PROGRESS, {"samples": later}).take_samples()) == 1


def test_a_handled_exception_passes_but_an_uncaught_one_stays():
    facts = told({"uncaught": RAISED, "handling": RAISED}, {"handling": None})
    assert (facts.handling, facts.uncaught.text) == (None, "E: why")


@pytest.mark.parametrize(("rank", "size"), [(-1, 8), (8, 8), (0, 1 << 40), (1e999, 8), ([], 8)])
def test_an_impossible_rank_is_ignored(rank, size):
    assert told({"identity": [rank, size]}).identity is None


def test_lines_that_are_no_messages_are_ignored():
    facts = ProbeFacts()
    for line in (b"\xff", b"", b"[1]", b"[" * 100_000):
        facts.take(line, 5.0)
    assert vars(facts) == vars(ProbeFacts()) | {"_decoder": ANY}


def test_a_damaged_or_huge_record_is_dropped_with_a_reason():
    record = ANSWER["record"]
    assert told({"record": record | {"sites": 3}}).answer[:2] == (None, "the record is damaged")
    huge = told({"record": record | {"groups": record["groups"] * 1000}}).answer
    assert huge[:2] == (None, "the record is over the limit of 1024 groups")


scalars = st.none() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()))
junk = scalars | st.lists(scalars | st.lists(scalars, max_size=3), max_size=3)


@st.composite
def spoiled(draw):
    """A good message with junk in one place."""
    message = copy.deepcopy(ANSWER | PROGRESS | {"uncaught": RAISED, "identity": [0, 3]})
    holder = message
    while True:
        key = draw(
            st.sampled_from(list(holder if isinstance(holder, dict) else range(len(holder))))
        )
        if not (isinstance(holder[key], dict | list) and holder[key] and draw(st.integers(0, 5))):
            holder[key] = draw(junk)
            return message
        holder = holder[key]


def leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, range):
        value = [value[0], len(value), value.step]
    return (
        [leaf for v in value for leaf in leaves(v)] if isinstance(value, list | tuple) else [value]
    )


@seeded
@given(spoiled())
def test_any_message_is_ignored_or_fits_the_protocol(message):
    facts = told(message)
    record = facts.answer and facts.answer.record
    kept = [facts.counts, facts.uncaught and facts.uncaught.frames, record and vars(record)]
    kept += [
        facts.take_samples(),
        [(s.function, s.name, abs(s.value), *s[3:]) for s in facts.steps],
    ]
    for thread in facts.dump.threads if facts.dump else ():
        kept += [thread.id, thread.name, [(f[:3], list(f.integers)) for f in thread.frames]]
    for leaf in leaves(kept):
        if isinstance(leaf, str):
            leaf.encode()
        elif leaf is not None:
            assert 0 <= leaf < 1 << 63
