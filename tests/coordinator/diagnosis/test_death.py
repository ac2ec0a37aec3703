"""What died first and why, and memory on its way to a limit."""

import pytest

from hangwatch_coordinator.explain.tense import in_hindsight
from hangwatch_coordinator.model.evidence import Exit, Failure, Memory, MemoryHolder, OomVerdict
from support.evidence import (
    BACKWARD,
    GIB,
    GUARDED,
    MIB,
    NOW,
    PLAIN,
    alarm,
    exited,
    job,
    judge,
    memory_history,
    own,
    rank,
    stack,
    words,
)
from support.programs_of_calls import Op, record_of


def oom_killed(ago_s=2, **fields):
    return exited(-9, ago_s, **{"oom": "certain", "oom_proof": "oom_kill rose"} | fields)


def leaking(seconds, bytes_per_s=36 * MIB, *, in_workers=False, **fields):
    def holdings(t):
        grown = (GIB, bytes_per_s * t) if in_workers else (GIB + bytes_per_s * t, 0)
        return [grown, (GIB, 0)]

    return memory_history(holdings, seconds, **fields)


def growth(fields):
    return judge(job(rank(PLAIN, 0, step=1), rank(PLAIN, 0, step=1), **fields)).growth


def test_the_first_failure_is_told_from_those_it_caused():
    evidence = job(exited(1, 4), exited(-11, 5), exited(-15, 3))
    assert alarm(evidence) == ("death", "signal", [1])
    assert "Ranks 0,2 failed or were stopped afterwards." in words(evidence).observed


@pytest.mark.parametrize("alone", [True, False])
def test_a_rank_that_the_launcher_stopped_did_not_fail_first(alone):
    lost = Failure("RuntimeError: Connection closed by peer", NOW - 4.5)
    evidence = job(exited(1, 4, failure=lost), exited(-15, 3.8, alone=alone), exited(0, 4.4))
    assert alarm(evidence) == ("death", "exit", [2])


def test_a_workers_crash_dates_its_ranks_failure():
    crash = Exit(77, NOW - 6, -7, name="pt_data_worker")
    evidence = job(exited(1, 4.2), exited(1, 4, child_exits=(crash,)))
    assert alarm(evidence) == ("death", "signal", [1])


def test_the_launcher_may_stop_a_rank_that_lost_its_worker():
    crash = Exit(77, NOW - 6, -11, name="pt_data_worker")
    evidence = job(exited(1, 4.2), exited(-15, 4, alone=False, child_exits=(crash,)))
    assert alarm(evidence) == ("death", "signal", [1])


def test_one_of_two_ranks_left_early():
    assert alarm(job(exited(1, 4), exited(0, 4.5))) == ("death", "exit", [1])
    assert alarm(job(exited(1, 4, PLAIN), exited(0, 14))) == ("death", "exit", [0])


def test_a_slow_exit_does_not_shift_the_blame_to_a_peer_that_lost_its_connection():
    cause = Failure("KeyError: 'label'", NOW - 6, stack(own(17, "batch['label']")))
    effect = Failure("RuntimeError: Connection closed by peer", NOW - 6.5)
    finding = judge(job(exited(1, 5, failure=effect), exited(1, 2, failure=cause))).fault
    assert [(c.rank.rank, c.frame.line) for c in finding.culprits] == [(1, 17)]


def test_a_rank_that_raised_is_to_blame_before_it_has_exited():
    lost = Failure("RuntimeError: Connection closed by peer", NOW - 4.5)
    raised = Failure("ValueError: corrupt sample", NOW - 4.4, PLAIN)
    evidence = job(exited(1, 4, failure=lost), rank(PLAIN, 4, failure=raised))
    assert alarm(evidence) == ("death", "exit", [1])
    assert judge(evidence).fault.culprits[0].frame.line == 40


def test_other_nodes_get_a_moment_to_tell_of_an_earlier_failure():
    assert alarm(job(exited(1, 0.3), rank(BACKWARD, 0))) is None
    assert alarm(job(exited(1, 1.5), rank(BACKWARD, 0))) == ("death", "exit", [0])


@pytest.mark.parametrize(
    "evidence",
    [
        job(exited(0, 3), exited(0, 2)),
        job(exited(None, 3), exited(None, 2)),
        job(exited(-15, 3, alone=False), exited(-15, 3, alone=False)),
        job(exited(-2, 3), exited(1, 2)),
        job(exited(1, 3), exited(-9, 2), interrupted=True),
        job(exited(1, 3, failure=Failure("KeyboardInterrupt", NOW - 3)), exited(1, 2)),
        job(exited(0, 60), rank(PLAIN, 0, main={"busy": True})),
    ],
    ids=["finish", "old kernel", "scancel", "SIGINT", "run saw it", "Ctrl-C", "one works on"],
)
def test_a_finish_or_a_cancel_is_no_incident(evidence):
    assert alarm(evidence) is None


def test_an_unknown_status_is_reported_as_that_once_others_fail():
    evidence = job(exited(None, 5, oom_proof="oom_kill did not rise"), exited(-15, 4))
    finding, said = judge(evidence).fault, words(evidence)
    assert (finding.cause, finding.confidence, finding.culprits[0].rank.rank) == (
        "exit",
        "likely",
        0,
    )
    assert "does not tell its exit status" in said.summary
    assert "Not an OOM kill: oom_kill did not rise." in said.observed


def test_a_sigkill_is_called_an_oom_kill_only_with_proof():
    assert alarm(job(exited(-9, 2), exited(1, 1.5))) == ("death", "signal", [0])
    assert alarm(job(exited(-9, 2, oom="unreadable"), exited(1, 1.5)))[1] == "signal"
    assert alarm(job(oom_killed(), exited(1, 1.5))) == ("death", "oom_kill", [0])


def test_the_culprit_took_the_memory_and_the_summary_names_the_victim():
    history = leaking(100, limit_bytes=6 * GIB, end=NOW - 2)
    evidence = job(exited(-15, 1), oom_killed(), **history)
    finding, said = judge(evidence).fault, words(evidence)
    assert finding.culprits[0].rank.rank == 0
    assert "killed rank 1" in said.summary and "6 GiB Slurm job limit" in said.summary
    assert "loss.item()" in said.next[0]


def big_and_flat_beside(grown_bytes, seconds=100, limit_gib=8.1, **fields):
    """Rank 0 holds 4 GiB and is killed. Ranks 1 and 2 hold 1 GiB each, and what they have grown."""
    history = memory_history(
        lambda t: [(4 * GIB, 0), *[(GIB + grown_bytes(t), 0)] * 2],
        seconds,
        limit_bytes=int(limit_gib * GIB),
        end=NOW - 2,
        **fields,
    )
    return job(oom_killed(), exited(-15, 1), exited(-15, 1), **history)


@pytest.mark.parametrize(
    ("evidence", "fix"),
    [
        (big_and_flat_beside(lambda t: t * GIB / 100), "loss.item()"),
        (big_and_flat_beside(lambda t: min(t, 100) * GIB / 100, seconds=220), "loss.item()"),
        (big_and_flat_beside(lambda t: t * GIB / 1000, limit_gib=6.21), "loss.item()"),
        (
            big_and_flat_beside(lambda t: t * GIB / 100, others=(MemoryHolder(5, "db", 9 * GIB),)),
            "loss.item()",
        ),
        (big_and_flat_beside(lambda t: max(0, t - 96) * GIB / 4), "mmap=True"),
    ],
    ids=["leak", "leak, then thrashing", "slow leak", "leak beside a large process", "spike"],
)
def test_growth_outranks_size(evidence, fix):
    assert alarm(evidence) == ("death", "oom_kill", [1, 2])
    said = words(evidence)
    assert "Rank 0 is only the victim: it was the largest, at 4 GiB." in said.summary
    assert fix in said.next[0]
    assert not any("afterwards" in text for text in said.observed)


def test_a_large_load_at_the_start_is_not_blamed_for_a_quick_leak_after_it():
    history = memory_history(
        lambda t: [(min(t, 4) * GIB, 0), (GIB + max(0, t - 8) * GIB / 8, 0)],
        16,
        limit_bytes=6 * GIB,
        end=NOW - 2,
    )
    evidence = job(oom_killed(), exited(-15, 1), **history)
    assert alarm(evidence)[2] == [1]
    assert "Rank 1 leaked" in words(evidence).summary


def test_a_leak_that_left_much_room_is_not_blamed_for_a_sudden_kill():
    evidence = big_and_flat_beside(lambda t: t * GIB / 100, limit_gib=20)
    assert alarm(evidence)[2] == [0]
    assert "sudden allocation" in " ".join(words(evidence).observed)


def test_growth_in_workers_has_its_own_fix():
    worker = Exit(77, NOW - 2, -9, "pt_data_worker", oom=OomVerdict.CERTAIN)
    history = leaking(100, in_workers=True, limit_bytes=6 * GIB, end=NOW - 2)
    evidence = job(exited(1, 1, child_exits=(worker,)), exited(-15, 0.5), **history)
    said = words(evidence)
    assert "killed DataLoader worker 77 of rank 0" in said.summary
    assert "cache" in said.next[0]


def test_a_spike_names_the_line_that_was_running():
    history = memory_history(
        lambda t: [(GIB + max(0, t - 96) * GIB, 0), (GIB, 0)], 100, limit_bytes=6 * GIB, end=NOW - 2
    )
    loading = stack(own(71, "teacher = torch.load(path)"))
    evidence = job(oom_killed(where=loading), exited(-15, 1), **history)
    said = words(evidence)
    assert said.summary.endswith("It was running train.py:71.")
    assert "mmap=True" in said.next[0]


def test_another_process_may_have_held_the_memory():
    history = leaking(100, 0, limit_bytes=8 * GIB, others=(MemoryHolder(55, "indexer", 6 * GIB),))
    evidence = job(oom_killed(), exited(-15, 1), **history)
    said = words(evidence)
    assert "indexer (pid 55), which is not a rank or a worker, holds 6 GiB." in said.observed
    assert said.likely[0].startswith("Another process took the memory")


@pytest.mark.parametrize(("limit_gib", "expected"), [(5.6, ("death", "oom_kill", [0])), (64, None)])
def test_a_container_that_falls_silent_at_its_limit_is_an_inferred_kill(limit_gib, expected):
    history = leaking(100, limit_bytes=int(limit_gib * GIB), scope="container", end=NOW - 8)
    ranks = [rank(PLAIN, silent=True) for _ in range(2)]
    evidence = job(*ranks, silent=True, heard_at=NOW - 8, **history)
    assert alarm(evidence) == expected
    assert not expected or "inferred" in words(evidence).summary


@pytest.mark.parametrize("total_s", [60, 400, 1700])
def test_the_forecast_made_halfway_is_within_a_fifth(total_s):
    rate = 62 * GIB / total_s
    history = memory_history(lambda t: [(GIB + rate * (t + t % 3 / 2), 0), (GIB, 0)], total_s // 2)
    assert growth(history).seconds_left == pytest.approx(total_s / 2, rel=0.2)


def test_a_warning_gives_rate_limit_time_and_step():
    assert words(job(rank(PLAIN, 0, step=1), rank(PLAIN, 0, step=1), **leaking(1000))).summary == (
        "Rank 0 (gpu-01, pid 1000) grows 18 MiB a step; the 64 GiB Slurm job limit will be "
        "reached in about 13 minutes, near step 3,530."
    )


def test_a_closed_warning_speaks_of_the_past():
    said = words(job(rank(PLAIN, 0, step=1), rank(PLAIN, 0, step=1), **leaking(1000)))
    assert in_hindsight(said.summary) == (
        "Rank 0 (gpu-01, pid 1000) grew 18 MiB a step; the 64 GiB Slurm job limit was about "
        "13 minutes away at the last forecast."
    )
    assert in_hindsight(said.observed[0]).startswith("37 GiB was in use")


@pytest.mark.parametrize(
    "history",
    [
        leaking(1000, MIB),
        leaking(1000, training=False),
        leaking(30, 100 * MIB),
        memory_history(lambda t: [(min(t, 500) * 100 * MIB, 0), (GIB, 0)], 700),
        memory_history(lambda t: [(GIB + t % 300 * 200 * MIB, 0), (GIB, 0)], 850),
        memory_history(lambda t: [(60 * GIB * (1 - 0.99**t), 0), (GIB, 0)], 300),
        memory_history(lambda t: [(GIB + 50 * GIB * (t > 290), 0), (GIB, 0)], 300),
    ],
    ids=["far away", "loading", "brief ramp", "plateau", "saw-tooth", "filling cache", "one jump"],
)
def test_memory_that_is_not_on_its_way_to_a_kill_raises_no_warning(history):
    assert growth(history) is None


@pytest.mark.parametrize(
    ("used", "size", "expected"),
    [
        (60 * MIB, 64 * MIB, "/dev/shm is full"),
        (0, 64 * MIB, "/dev/shm is so small"),
        (0, 24 * GIB, "A file"),
    ],
)
def test_a_bus_error_is_put_down_to_dev_shm_only_if_its_reading_allows(used, size, expected):
    crash = Exit(77, NOW - 6, -7, name="pt_data_worker")
    memory = Memory("host", 64 * GIB, GIB, size, used)
    evidence = job(exited(1, 4, child_exits=(crash,)), exited(-15, 3), memory=memory)
    assert words(evidence).likely[0].startswith(expected)


def test_an_abort_inside_a_collective_shows_its_line_and_the_peers_last_call():
    peer = exited(1, 3)
    peer.record = record_of([Op((0, 1), 24, elements=24)], 1, 1, [((0, 1), "")])
    evidence = job(exited(-6, 4, GUARDED, stack_is_exact=True), peer)
    said = words(evidence)
    assert said.summary.endswith("It was in all_reduce at train.py:24.")
    assert "of rank 1 was all_reduce of 24 floats at train.py:24" in said.observed[0]
    assert judge(evidence).fault.confidence == "likely"
