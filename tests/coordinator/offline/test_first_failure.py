"""A log's first failure is chosen by the same standings as a live job's."""

import pytest

from support.analyzing import analyzed, verdict, words
from support.saved_logs import raised

BUG = "KeyError: 'label'"
LOST_SERVER = "ConnectionResetError: [Errno 104] Connection reset by peer"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:5"


def chained(rank, earlier, later):
    link = f"[rank{rank}]: During handling of the above exception, another exception occurred:\n"
    return raised(rank, earlier, line=3) + link + raised(rank, later, line=5)


def test_a_bug_is_blamed_before_an_earlier_lost_connection(tmp_path):
    document = analyzed(tmp_path, {"job.log": raised(0, LOST_SERVER, line=3) + raised(1, BUG)})
    assert verdict(document) == ("death", "exit", [(1, 7)])
    assert document["fault_of"] == "code"


def test_a_lost_connection_is_blamed_before_an_earlier_lost_peer(tmp_path):
    document = analyzed(
        tmp_path, {"job.log": raised(0, LOST_PEER, line=3) + raised(1, LOST_SERVER)}
    )
    assert verdict(document) == ("death", "exit", [(1, 7)])


def test_a_bug_is_blamed_before_an_error_whose_handler_lost_a_peer(tmp_path):
    log = chained(0, "ValueError: a bad batch", LOST_PEER) + raised(1, BUG)
    assert verdict(analyzed(tmp_path, {"job.log": log})) == ("death", "exit", [(1, 7)])


def test_an_error_whose_handler_lost_a_peer_may_not_have_been_fatal(tmp_path):
    document = analyzed(tmp_path, {"job.log": chained(0, BUG, LOST_PEER) + raised(1, LOST_PEER)})
    assert verdict(document) == ("death", "exit", [(0, 3)])
    assert document["retry"] == "unknown" and "led to an exception" in words(document)


def test_the_end_of_an_epoch_does_not_make_a_victim_the_culprit(tmp_path):
    log = chained(0, "StopIteration", LOST_PEER) + raised(2, LOST_PEER)
    document = analyzed(tmp_path, {"job.log": log})
    assert [each["rank"] for each in document["culprits"]] == [1]
    assert document["retry"] != "no"


def test_a_broken_gpu_counts_if_its_rank_may_have_failed_as_early(tmp_path):
    broken = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    document = analyzed(tmp_path, {"a.log": raised(0, BUG), "b.log": raised(1, broken, line=3)})
    assert document["fault_of"] == "machine"


def test_a_download_that_broke_off_is_blamed_before_a_later_vague_error(tmp_path):
    broke_off = "requests.exceptions.ConnectionError: ('Connection aborted.', RemoteDisconnected())"
    vague = "torch.distributed.DistBackendError: NCCL error: unhandled system error"
    document = analyzed(tmp_path, {"job.log": raised(0, broke_off, line=3) + raised(1, vague)})
    assert verdict(document) == ("death", "exit", [(0, 3)])
    assert document["fault_of"] == "network"


STOPPING = "W0101 10:00:30.000 99 api.py:897] Sending process 101 closing signal SIGTERM\n"
VAGUE = "torch.distributed.DistBackendError: NCCL error in: a.cpp:19, unhandled system error"


@pytest.mark.parametrize(
    "later", [STOPPING + raised(1, BUG), raised(1, VAGUE)], ids=["in a handler", "of NCCL"]
)
def test_an_error_that_may_be_a_result_does_not_take_the_blame(tmp_path, later):
    document = analyzed(tmp_path, {"job.log": raised(0, LOST_SERVER, line=3) + later})
    assert verdict(document) == ("death", "exit", [(0, 3)])
    assert document["retry"] != "no"


@pytest.mark.parametrize(("struck", "retry"), [(1, "no"), (2, "unknown")])
def test_an_illegal_access_on_two_ranks_is_in_doubt_whatever_their_lines(tmp_path, struck, retry):
    illegal = "RuntimeError: CUDA error: an illegal memory access was encountered"
    log = "".join(raised(rank, illegal, line=20 + rank) for rank in range(struck))
    log += "".join(
        f"[rank{rank}]:[E101 10:10:00.000 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught "
        "collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, "
        "Timeout(ms)=600000) ran for 600001 milliseconds before timing out.\n"
        for rank in range(struck, 4)
    )
    assert analyzed(tmp_path, {"job.log": log})["retry"] == retry


def test_an_exception_keeps_its_underscores(tmp_path):
    text = "__main__.BadBatchError: not in __all__"
    assert text in words(analyzed(tmp_path, {"job.log": raised(0, text)}))
