"""A log's first failure is chosen by the same standings as a live job's."""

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
