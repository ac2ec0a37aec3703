"""The probe says why a torch gives no record or no counts, and does not merely show nothing."""

import pytest

from support.probes import TORCH_TABLES, answer, link_to, probed
from support.programs import until

RENAMED = 'world.pg_map[group] = ("new", 0)'
CASES = {
    "recorder off": ("", {"TORCH_FR_BUFFER_SIZE": "0"}, "TORCH_FR_BUFFER_SIZE=0 turns Flight"),
    "no watchdog": ("", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, "under TORCH_NCCL_BLOCKING_WAIT"),
    "no recorder": (RENAMED, {}, "has no Flight Recorder for the backend new"),
    "no counts": (f"{RENAMED}; del Group._get_sequence_number_for_group", {}, "not counted either"),
    "empty recorder": ("bindings._dump_nccl_trace_json = lambda *_: b'{}'", {}, "stays empty"),
    "the job's own group": ('Group.__module__ = "job"; ' + RENAMED, {}, "not counted either"),
    "other tables": ("del world.pg_names", {}, "cannot read the calls of torch (AttributeError)"),
    "other groups": ("del world.pg_map", {}, "cannot read the process groups of torch"),
}


def link_to_rank(start, change, **variables):
    source = f"{TORCH_TABLES}\n{change}\nprint('ready'); input()"
    link = link_to(start(source, env=probed(**variables)).pid)
    link.follow()
    return link


@pytest.mark.parametrize(("change", "variables", "reason"), CASES.values(), ids=CASES)
def test_the_reason_is_told_without_being_asked_for(start, change, variables, reason):
    link = link_to_rank(start, change, **variables)
    assert reason in until(lambda: link.facts.calls_error)
    record = answer(link).record
    assert record is None or not record.has_calls


FAKE_GROUP = """other = Group()
world.pg_names[other], world.pg_group_ranks[other], world.pg_map[other] = "1", {0: 0}, ("fake", 0)
"""
ONLY_SENDS_ON_GLOO = """world.pg_map[group] = ("gloo", 0)
bindings._dump_fr_trace = bindings._dump_fr_trace_json = lambda *_: b"{}"
"""


@pytest.mark.parametrize("change", ["", FAKE_GROUP, ONLY_SENDS_ON_GLOO], ids=["", "fake", "sends"])
def test_a_torch_that_gives_what_it_can_has_no_error(start, change):
    link = link_to_rank(start, change)
    until(lambda: link.facts.counts and link.facts.counts.still_s > 1)
    assert (link.facts.calls_error, link.facts.failures) == ("", {})


BREAKS = {
    "stacks (NoSingleGil)": "probe.frames._is_gil_enabled = bool",
    "samples and steps (AttributeError)": "del probe.samples.StackSampler.sample",
    "finished calls (TypeError)": "bindings._dump_nccl_trace_json = len; Group.sequence = 1",
    "locals (UnknownLayout)": "probe.local_values._SEARCHED_WORDS = 0",
    "anything, as its thread has ended (TypeError)": "probe.progress.Progress.message = None",
}


@pytest.mark.parametrize(("text", "change"), BREAKS.items(), ids=list(BREAKS))
def test_a_part_of_the_probe_that_keeps_failing_is_warned_of(start, caplog, text, change):
    link = link_to_rank(start, f"probe = sys.modules['hangwatch_probe']; {change}")
    until(lambda: link.read_exit_file() or link.facts.failures.get(text))
    assert f"the probe in a rank cannot read {text}" in caplog.messages


def test_without_locals_the_probe_leaves_dumps_to_py_spy(start):
    link = link_to_rank(start, "sys.modules['hangwatch_probe.local_values']._SEARCHED_WORDS = 0")
    assert link.dump(20) is None
    assert link.facts.dump.threads == []
