"""When slow incidents open and close, on a model of a job's steps."""

import pytest

from support.timed_jobs import START, Loop, TimedJob

EVALUATIONS = {
    "outside the training function": Loop("score"),
    "without gradients": Loop(header="with torch.no_grad():"),
    "between two steps": Loop(counts_steps=False),
}


def slower(ranks, factor, *, since=0, until=1e9, step_s=0.2):
    def work(rank, at, random):
        is_slow = rank in ranks and since <= at < until
        return step_s * random.uniform(0.97, 1.03) * (factor if is_slow else 1)

    return work


def test_a_slow_rank_opens_one_incident_which_closes_when_it_recovers(tmp_path, caplog):
    job = TimedJob(tmp_path, 16, slower({11}, 1.5, since=40, until=140))
    assert job.run(50) == []
    assert job.run(60) == [("opened", "slow", [11])]
    assert job.coordinator.incidents()[0]["lost_percent"] == pytest.approx(33, abs=6)
    assert job.monitor.diagnosis.state == "running"
    assert job.run(100)[1:] == [("closed", "slow", [11])]
    assert job.monitor.pace.whole_run.laggards == (11,)
    assert not caplog.records


@pytest.mark.parametrize("loading", [set(), {2}])
def test_a_worker_is_sampled_only_for_a_suspect_that_waits_for_its_data(tmp_path, loading):
    job = TimedJob(tmp_path, 4, slower({2}, 1.5), loading=loading)
    assert job.run(60) == [("opened", "slow", [2])]
    assert job.sampled_workers == loading


def test_a_rank_that_has_not_been_measured_is_compared_too(tmp_path):
    def work(rank, at, random):
        """Rank 1 only seems slow, since rank 2 waits longer still."""
        return (0.12, 0.08, 0.02)[rank]

    job = TimedJob(tmp_path, 3, work, steps_per_s=8, unmeasured={0}, loading={0})
    assert job.run(30)[0] == ("opened", "slow", [0])
    assert job.sampled_workers == {0}


def test_the_second_comparison_is_as_long_as_it_takes_to_be_sure(tmp_path):
    job = TimedJob(tmp_path, 2, slower({1}, 2, since=20, step_s=0.25))
    assert (job.run(38), job.requests) == ([("opened", "slow", [1])], 2)


def test_the_kernel_is_asked_only_about_a_rank_that_was_behind_and_one_peer(tmp_path):
    job = TimedJob(tmp_path, 8, slower({2}, 2))
    assert job.run(60) == [("opened", "slow", [2])]
    first, second, *_ = job.kernel_requests
    assert not first and 2 in second and len(second) < 3


def test_comparisons_end_once_no_rank_has_been_behind_in_all_of_them(tmp_path):
    def work(rank, at, random):
        """Rank 0 is slow until it is compared, and then ranks 0 and 1 take turns."""
        return 0.1 if rank == len(job.kernel_requests[1:]) % 2 else 0.05

    job = TimedJob(tmp_path, 2, work, steps_per_s=10)
    assert job.run(60) == []
    assert [bool(ranks) for ranks in job.kernel_requests[:3]] == [False, True, False]


def test_the_ranks_of_one_node_are_one_incident(tmp_path):
    job = TimedJob(tmp_path, 32, slower(range(8, 16), 2))
    assert job.run(60) == [("opened", "slow", list(range(8, 16)))]


def test_a_part_of_the_job_on_many_nodes_is_not_even_sampled(tmp_path):
    job = TimedJob(tmp_path, 32, slower(range(0, 32, 4), 2))
    assert (job.run(60), job.requests) == ([], 0)
    assert job.monitor.pace.balance.lost == pytest.approx(0.5, abs=0.1)


def test_long_steps_are_sampled_for_longer(tmp_path):
    job = TimedJob(tmp_path, 4, slower({1}, 1.6, step_s=2))
    assert job.run(200) == [("opened", "slow", [1])]


@pytest.mark.parametrize("seed", [0, 8])
def test_a_rank_near_the_threshold_does_not_flap_or_take_a_neighbour_along(tmp_path, seed):
    job = TimedJob(tmp_path, 4, slower({2}, 1.13), seed=seed)
    assert job.run(1200) == [("opened", "slow", [2])]


@pytest.mark.parametrize(
    "work",
    [
        lambda rank, at, random: random.uniform(0.1, 0.3),
        lambda rank, at, random: random.uniform(1, 5),
        lambda rank, at, random: 0.2 + 15 * (rank == 0 and at % 40 < 0.21),
        lambda rank, at, random: 0.2 + 4 * (rank == 0 and at % 8 < 0.21),
        slower({0}, 1.05),
    ],
    ids=["uneven", "uneven and long", "checkpoints", "frequent checkpoints", "a little slower"],
)
def test_an_uneven_job_opens_nothing(tmp_path, work):
    assert TimedJob(tmp_path, 2, work).run(600) == []


def test_the_ranks_of_a_node_that_is_a_little_slow_are_not_named_anew_each_minute(tmp_path):
    changes = TimedJob(tmp_path, 16, slower(range(8, 16), 1.22, step_s=0.1)).run(240)
    assert len(changes) <= 3 and changes[-1][2] == list(range(8, 16))


def test_two_slow_nodes_are_both_named(tmp_path):
    job = TimedJob(tmp_path, 32, slower({1, 2, 3, 12}, 2))
    assert job.run(60)[-1][2] == [1, 2, 3, 12]


def test_a_culprit_that_recovers_is_no_longer_named(tmp_path):
    def work(rank, at, random):
        return 0.2 if rank == 1 or (rank == 2 and at < 60) else 0.1

    changes = TimedJob(tmp_path, 8, work).run(150)
    assert changes == [("opened", "slow", [1, 2]), ("revised", "slow", [1])]


def test_a_rank_with_a_little_more_to_do_is_not_blamed_with_the_slow_one(tmp_path):
    job = TimedJob(tmp_path, 3, lambda rank, at, random: (0.02, 0.006, 0.04)[rank])
    assert job.run(60) == [("opened", "slow", [2])]


@pytest.mark.parametrize("since", [40, 41, 42])
@pytest.mark.parametrize("ranks", [3, 16])
def test_a_slow_rank_is_named_within_twenty_seconds(tmp_path, ranks, since):
    job = TimedJob(tmp_path, ranks, slower({1}, 1.6, since=since, step_s=0.06), steps_per_s=10)
    assert job.run(since + 20) == [("opened", "slow", [1])]


@pytest.mark.parametrize("since", [40, 41, 42])
def test_a_rank_that_is_slow_for_eight_seconds_opens_nothing(tmp_path, since):
    work = slower({1}, 2, since=since, until=since + 8, step_s=0.05)
    assert TimedJob(tmp_path, 3, work, steps_per_s=20).run(100) == []


@pytest.mark.parametrize("seconds", [5, 12, 21])
@pytest.mark.parametrize("counters", [True, False])
def test_one_checkpoint_opens_nothing(tmp_path, seconds, counters):
    def work(rank, at, random):
        return 0.05 + seconds * (rank == 0 and 40 <= at < 40.06)

    assert TimedJob(tmp_path, 3, work, counters=counters, steps_per_s=20).run(100) == []


@pytest.mark.parametrize("since", [40, 41, 42])
@pytest.mark.parametrize("evaluation", EVALUATIONS.values(), ids=EVALUATIONS)
def test_an_uneven_evaluation_of_twenty_seconds_opens_nothing(tmp_path, evaluation, since):
    def loop(at):
        return evaluation if since <= at < since + 21 else Loop()

    work = slower({0}, 2, since=since, until=since + 21, step_s=0.05)
    assert TimedJob(tmp_path, 3, work, loop=loop, steps_per_s=20).run(90) == []


def test_a_rank_that_is_slow_on_and_off_keeps_its_second_incident_until_that_ends(tmp_path):
    def work(rank, at, random):
        return 0.2 if rank == 1 and at % 120 < 60 and at < 480 else 0.1

    job = TimedJob(tmp_path, 3, work)
    assert [change for change, *_ in job.run(480)] == ["opened", "closed", "opened"]
    assert job.run(400)[3:] == [("closed", "slow", [1])]


def test_frequent_checkpoints_open_nothing_without_a_step_counter_either(tmp_path):
    def work(rank, at, random):
        return 0.2 + 4 * (rank == 0 and at % 8 < 0.21)

    assert TimedJob(tmp_path, 2, work, counters=False).run(600) == []


@pytest.mark.parametrize("evaluation", EVALUATIONS.values(), ids=EVALUATIONS)
def test_an_evaluation_neither_opens_an_incident_nor_closes_one(tmp_path, evaluation):
    def changes(name, factor_in_training, factor_in_evaluation):
        def loop(at):
            return evaluation if 60 <= at < 150 else Loop()

        def work(rank, at, random):
            factor = factor_in_evaluation if loop(at) is evaluation else factor_in_training
            return 0.1 * (factor if rank == 0 else 1)

        return TimedJob(tmp_path / name, 3, work, loop=loop).run(220)

    assert changes("healthy", 1, 2) == []
    assert changes("slow", 2, 1) == [("opened", "slow", [0])]


def test_a_pipeline_is_compared_with_its_first_steps_and_not_with_its_start_up(tmp_path):
    def changes(name, heavy_since):
        def loop(at):
            return Loop(waits_in="recv", makes_calls=not 2 < at < 40)

        work = slower({2}, 2, since=heavy_since)
        return TimedJob(tmp_path / name, 3, work, loop=loop).run(160)

    assert changes("by design", 40) == []
    assert changes("later", 100) == [("opened", "slow", [2])]


def test_ranks_that_take_turns_lose_time_to_no_one(tmp_path):
    job = TimedJob(tmp_path, 8, lambda rank, at, random: random.uniform(0.1, 0.3))
    job.run(40)
    assert job.monitor.pace.balance.laggards == ()
    assert job.monitor.pace.balance.lost == pytest.approx(0.29, abs=0.06)
    assert job.monitor.pace.steps_per_second == pytest.approx(2, rel=0.1)


def test_a_slow_incident_does_not_delay_a_later_hang(tmp_path):
    def seconds_to_deadlock(name, factor):
        job = TimedJob(tmp_path / name, 8, slower({3}, factor))
        before = len(job.run(60))
        job.job.deadlock(START + 60, 5)
        while len(job.run(1)) == before:
            assert job.now < START + 90
        return before, job.changes[-1], job.now

    even, slow = seconds_to_deadlock("even", 1), seconds_to_deadlock("slow", 2)
    assert (even[:2], slow) == ((0, ("opened", "deadlock", [5])), (1, *even[1:]))
