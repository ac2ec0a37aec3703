"""Logs of an error that torch's distributed checkpoint has raised on all ranks."""

from support.analyzing import analyzed, verdict, words
from support.saved_logs import raised

SHARED = "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:"


def log_of(ranks, failing):
    inner = (
        f"Traceback (most recent call last): (RANK {failing})",
        '  File "/env/site-packages/torch/distributed/checkpoint/utils.py", line 9, in write',
        "    local_data = map_fun()",
        "OSError: [Errno 28] No space left on device",
    )
    return "".join(
        raised(rank, f"{SHARED}dict_keys([{failing}])")
        + "".join(f"[rank{rank}]: {line}\n" for line in inner)
        for rank in ranks
    )


def test_the_rank_that_had_the_error_is_blamed_for_it(tmp_path):
    document = analyzed(tmp_path, {"job.log": log_of([0, 2, 1], 2)})
    assert verdict(document) == ("death", "exit", [(2, 7)])
    assert "No space left" in document["summary"] and "A disk is full" in words(document)


def test_a_number_within_another_group_blames_no_bystander(tmp_path):
    assert verdict(analyzed(tmp_path, {"job.log": log_of([3], 0)})) == ("death", "exit", [(3, 7)])
