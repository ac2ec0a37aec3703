"""Advice that rests on a library's frame, a handler's frame, the kind of call, or settings."""

from dataclasses import replace

import pytest

from hangwatch_coordinator.model.records import Call, CallHistory, Group, Record
from support.evidence import (
    BACKWARD,
    NOW,
    alarm,
    collective,
    installed,
    job,
    library,
    own,
    rank,
    stack,
    words,
)

C10D = "torch/distributed/distributed_c10d.py"
BROADCAST = library(C10D, "broadcast_object_list")


def alone(*frames):
    return words(job(rank(stack(*frames)), rank(BACKWARD), rank(BACKWARD)))


def test_the_library_function_that_hides_a_collective_is_named():
    line = own(40, "path = trainer.output_dir", "if rank == 0:")
    said = alone(BROADCAST, installed("accelerate/state.py", "output_dir"), line)
    assert "`output_dir` (accelerate/state.py), which calls broadcast_object" in said.observed[-1]
    assert said.next[0].startswith("Use `output_dir` at train.py:40 on every rank")


def test_a_collective_that_the_line_names_is_not_explained():
    said = alone(*collective("all_reduce", 40, "if rank == 0:").frames[:2])
    assert "That line" not in " ".join(said.observed)


def test_a_decorator_for_rank_0_is_a_rank_check():
    wrapper = installed("lightning_utilities/core/rank_zero.py", "wrapped_fn")
    said = alone(BROADCAST, own(40, "share()", function="hook"), wrapper)
    assert "rank check" in said.likely[0] and "rank_zero_only" in said.observed[-1]


HANDLERS = (
    own(12, "save()", function="on_term", handles_signal=True),
    installed("lightning/pytorch/trainer/connectors/signal_connector.py", "_sigusr_handler_fn"),
)


@pytest.mark.parametrize("handler", HANDLERS, ids=["the user's", "Lightning's"])
def test_a_collective_in_a_signal_handler_is_to_be_moved_into_the_loop(handler):
    said = alone(library(C10D, "barrier"), handler, own(28, "forward()"))
    assert f"signal handler `{handler.function}`" in " ".join(said.observed)
    assert said.next[0].startswith("Only set a flag")


def test_a_signal_handler_may_wait_for_the_code_that_it_interrupted():
    locked = stack(library("threading.py", "acquire"), HANDLERS[0], own(28, "log()"))
    said = words(job(rank(locked, 40), rank(BACKWARD, 40)))
    assert "interrupted the very code" in said.likely[0]


def with_sizes(operation, site, sizes):
    group = Group("0", (0, len(sizes), 1), backend="nccl", on_stream=True)
    calls = (Call(0, operation, size, "float", site) for size in sizes)
    records = (Record((group,), CallHistory((call,), (0,), (9,)), [0]) for call in calls)
    return job(*(rank(site, 40, on="spinning", record=record) for record in records))


def test_unequal_gradients_are_not_put_down_to_the_shape_of_the_data():
    reduce = installed("torch/distributed/fsdp/_fully_shard/_fsdp_collectives.py", "foreach_reduce")
    site = stack(library(C10D, "reduce_scatter_tensor"), reduce, *BACKWARD.frames[:3])
    sharded = with_sizes("_reduce_scatter_base", site, [90, 60, 90])
    assert alarm(sharded) == ("deadlock", "mismatched_call", [1])
    assert "FSDP2 reduces only the gradients that exist" in words(sharded).likely[0]
    assert "models differ" in words(with_sizes("all_reduce", BACKWARD, [90, 60, 90])).likely[0]
    own_call = with_sizes("all_reduce", collective("all_reduce", 9), [90, 60, 90])
    assert "Pad what depends" in words(own_call).next[0]


def meeting(*settings, size=None):
    """Each setting is a rank's node, and the host and the port at which it expects the store."""
    where, ranks = stack(library(C10D, "init_process_group"), own(9, "set_up()")), []
    for number, (node, host, port) in enumerate(settings):
        members = 0, size or len(settings), 1
        group = Group("0", members, own_rank=number, store_host=host, store_port=port)
        record = Record((), CallHistory((), (), ()), joining=group)
        ranks.append(rank(where, 40, node=node, record=record))
    return job(*ranks)


@pytest.mark.parametrize(
    ("settings", "blamed", "said"),
    [
        ([("a", "a", port) for port in (1, 2, 3)], [1, 2], "different ports"),
        ([("a", "a", port) for port in (1, 2, 2)], [0], "a:2 on ranks 1-2 and a:1 on rank 0"),
        ([(node, "localhost", 1) for node in "abb"], [1, 2], "A loopback address"),
    ],
)
def test_ranks_that_look_for_the_store_in_different_places_are_told_so(settings, blamed, said):
    evidence = meeting(*settings)
    assert alarm(evidence) == ("stall", "mismatched_call", blamed)
    assert said in words(evidence).summary and "MASTER_PORT once" in words(evidence).next[0]


@pytest.mark.parametrize(
    "evidence",
    [
        meeting(("a", "localhost", 1), ("b", "a.cluster", 1), ("c", "10.0.0.1", 1)),
        meeting(("a", "a", 1), ("a", "", 0)),
        meeting(*(("a", "a", port) for port in (1, 1, 2, 2)), size=2),
    ],
    ids=["names of one host", "one is past the rendezvous", "two worlds"],
)
def test_settings_that_may_fit_together_are_no_mistake(evidence):
    assert alarm(evidence) == ("stall", "communication", [])


@pytest.mark.parametrize(
    ("inner", "is_reported"),
    [
        (library("torch/distributed/rendezvous.py", "_create_c10d_store"), True),
        (library(C10D, "_new_process_group_helper"), False),
    ],
    ids=["polls its store", "connects to its peers"],
)
def test_traffic_during_set_up_is_progress_unless_it_is_the_polling_of_a_store(inner, is_reported):
    where = stack(inner, library(C10D, "init_process_group"), own(9, "set_up()"))
    evidence = job(rank(where, 40, process={"traffic_at": NOW}), rank(where, 40))
    assert bool(alarm(evidence)) == is_reported


def test_ranks_that_never_come_raise_the_question_of_the_world_size_and_of_their_numbers():
    evidence = replace(meeting(("a", "a", 1), ("a", "a", 1), size=4), world_size=4)
    assert "more than the ranks that were started" in words(evidence).likely[0]
    said = words(replace(evidence, has_duplicates=True))
    assert "same rank number" in said.observed[-1] and "--node-rank" in said.next[0]
