"""Whose fault a finding is and whether a retry helps, by itself and after earlier attempts."""

import pytest

from hangwatch_coordinator.catalog.errors import ERRORS
from hangwatch_coordinator.catalog.errors.gpus import XIDS
from hangwatch_coordinator.diagnosis.deaths.error import error_of
from hangwatch_coordinator.incidents.life_cycle import JobIncidents
from hangwatch_coordinator.incidents.state import Owner
from hangwatch_coordinator.model.evidence import Failure, LoopCounter, Memory, Node, Xid
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.text import news_lines
from hangwatch_coordinator.tracking.launches import Launch, Launches
from support.analyzing import incidents_in
from support.evidence import (
    BACKWARD,
    BARRIER,
    NOW,
    PLAIN,
    SLEEP,
    collective,
    exited,
    gpu,
    job,
    judge,
    rank,
)
from support.saved_logs import log

BUG = "KeyError: 'label'"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
DOWNLOAD = "urllib.error.HTTPError: HTTP Error 503: Service Unavailable"
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:2871"
TIMED_OUT = "RuntimeError: [gloo] Timed out waiting 1800000ms for recv operation to complete"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
FULL_GPU = "RuntimeError: CUDA out of memory. Tried to allocate"
ODD = "RuntimeError: the flux is off"


def raising(text, *, culprit=3, where=PLAIN, step=None, ran_s=20):
    """Two nodes with two ranks each, of which one has raised."""
    ranks = [exited(-15, 4, alone=False) for _ in range(4)]
    ranks[culprit] = exited(1, 5, failure=Failure(text, NOW - 5.2, where))
    for number, each in enumerate(ranks):
        each.node, each.process.started_at = f"n{number // 2}", NOW - ran_s
        if step is not None:
            each.process.counters = (LoopCounter("train", "step", step, NOW - 6, True, True),)
    return job(*ranks)


def documents_of(*attempts):
    launch, documents = Launch("launch"), []
    for number, evidence in enumerate(attempts):
        evidence.attempt, evidence.earlier_failures = number, launch.failures_before(str(number))
        events = []
        incidents = JobIncidents(lambda *event, to=events: to.append(event[1]), Owner("host", 1))
        incidents.follow(judge(evidence))
        launch.note_failure(str(number), incidents.failure)
        documents.append(events[0])
    return documents


def answer(*attempts):
    document = documents_of(*attempts)[-1]
    return document["fault_of"], document["retry"], *document["suspect_nodes"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BUG, ("code", "no")),
        (ECC, ("machine", "elsewhere", "n1")),
        (DOWNLOAD, ("network", "yes")),
        (ODD, ("unknown", "unknown")),
    ],
)
def test_an_exception_is_answered_by_its_row(text, expected):
    assert answer(raising(text)) == expected


def test_a_live_jobs_illegal_access_is_no_only_for_the_third_time():
    documents = documents_of(*(raising(ILLEGAL) for _ in range(3)))
    assert [each["retry"] for each in documents] == ["unknown", "unknown", "no"]


@pytest.mark.parametrize(
    ("used_mib", "size_mib", "expected"),
    [(60, 64, ("setup", "no")), (1, 64, ("setup", "unknown")), (1, 9000, ("unknown", "unknown"))],
)
def test_a_workers_bus_error_is_no_only_if_shm_was_read_as_full(used_mib, size_mib, expected):
    evidence = raising("RuntimeError: DataLoader worker (pid 4) is killed by signal: Bus error.")
    memory = Memory("host", 8 << 30, 1 << 30, size_mib << 20, used_mib << 20)
    evidence.nodes = [Node("n0", (0, 1), NOW), Node("n1", (2, 3), NOW, memory=memory)]
    assert answer(evidence) == expected


def test_every_error_from_outside_the_job_has_advice_of_its_own():
    outside = ("machine", "network")
    assert [row.pattern for row in ERRORS if row.fault_of in outside and not row.advice] == []


@pytest.mark.parametrize(
    ("xid", "expected"),
    [
        (Xid(79, NOW - 6), ("machine", "elsewhere", "n0")),
        (Xid(79, NOW - 3600), ("code", "no")),
        (Xid(31, NOW - 6), ("code", "no")),
    ],
)
def test_a_fatal_xid_just_before_outweighs_the_exception_and_its_advice(xid, expected):
    evidence = raising(BUG)
    evidence.ranks[0].gpus = (gpu("idle", 5, xids=(xid,)),)
    [document] = documents_of(evidence)
    assert answer(evidence) == expected
    assert ("Fix the exception" in document["next"][0]) == (expected[0] == "code")
    assert any("Xid 79" in text for text in document["observed"]) == (expected[0] == "machine")


@pytest.mark.parametrize(
    ("earlier", "fault_of"),
    [(Xid(31, NOW - 10), "code"), (Xid(31, NOW - 3600), "machine"), (Xid(63, NOW - 10), "machine")],
)
def test_a_gpus_timeout_that_follows_the_programs_own_xid_blames_no_machine(earlier, fault_of):
    evidence = raising(BUG)
    evidence.ranks[0].gpus = (gpu("idle", 5, xids=(earlier, Xid(109, NOW - 6))),)
    assert answer(evidence)[0] == fault_of


@pytest.mark.parametrize(
    ("other", "expected"), [(ECC, ("machine", "elsewhere", "n0")), (DOWNLOAD, ("code", "unknown"))]
)
def test_a_bug_is_not_sure_to_recur_if_another_rank_failed_otherwise_as_early(other, expected):
    evidence = raising(BUG)
    evidence.ranks[0].failure, evidence.ranks[0].exit.code = Failure(other, NOW - 5.1, SLEEP), 1
    assert answer(evidence) == expected


@pytest.mark.parametrize(
    ("guard", "retry"),
    [
        ("if rank == 2:", "no"),
        ("if dist.get_rank() == world_size - 1 and (step + 1) % args.log == 0:", "no"),
        ("if self.trainer.is_global_zero and batch_idx == FIRST:", "no"),
        ("if args.evaluate:|if int(os.environ['RANK']) == 2:", "no"),
        ("if rank == 2 and loss > args.worst:", "unknown"),
        ("if rank == 2 and torch.isnan(losses[step]).any():", "unknown"),
        ("if time.time() > deadline:|if rank == 2:", "unknown"),
        ("if loss > worst:", "unknown"),
        ("except OSError:", "unknown"),
    ],
)
def test_a_deadlock_is_sure_to_recur_only_if_the_rank_decides_on_the_call(guard, retry):
    alone = collective("all_reduce", 20, *guard.split("|"))
    assert answer(job(rank(BACKWARD), rank(BACKWARD), rank(alone))) == ("code", retry)


def beside_a_silent_node(other, silent_s):
    evidence = job(other, rank(BACKWARD, silent_s, silent=True, node="n1"))
    evidence.ranks[1].observed_at = NOW - silent_s
    evidence.nodes = [Node("n0", (0,), NOW), Node("n1", (1,), NOW - silent_s, silent=True)]
    return evidence


@pytest.mark.parametrize(
    ("silent_s", "expected"), [(45, ("machine", "elsewhere", "n1")), (900, ("unknown", "unknown"))]
)
def test_a_silent_node_is_not_at_fault_for_a_hang_if_the_job_trained_on(silent_s, expected):
    evidence = beside_a_silent_node(rank(BACKWARD, 40, collective_at=NOW - 40), silent_s)
    assert documents_of(evidence)[0]["cause"] == "node_lost"
    assert answer(evidence) == expected


@pytest.mark.parametrize(
    ("text", "expected"), [(LOST, ("machine", "elsewhere", "n1")), (BUG, ("unknown", "unknown"))]
)
def test_a_silent_node_is_not_at_fault_for_a_bug_elsewhere(text, expected):
    failed = exited(1, 5, failure=Failure(text, NOW - 5.2, PLAIN))
    assert answer(beside_a_silent_node(failed, 10)) == expected


@pytest.mark.parametrize("text", [LOST, TIMED_OUT])
@pytest.mark.parametrize("culprits", [(3, 3, 3), (2, 3, 2)])
def test_missing_a_peer_three_times_at_one_line_and_on_one_node_settles_nothing(text, culprits):
    attempts = [raising(text, culprit=each) for each in culprits]
    assert answer(*attempts) == ("unknown", "unknown")
    assert documents_of(*attempts)[-1]["repeat_of"]


def test_the_third_failure_at_one_line_is_no_and_each_repeat_is_one_line():
    texts = [f"RuntimeError: the flux of process {pid} is off" for pid in (71, 85, 1093)]
    first, *later = documents_of(*(raising(text) for text in texts))
    assert [each["retry"] for each in (first, *later)] == ["unknown", "unknown", "no"]
    assert [each["repeat_of"] for each in (first, *later)] == [None, first["id"], first["id"]]
    assert len(news_lines(first)) > 5
    assert plain(news_lines(later[1])) == (
        "AGAIN  Restart 2 of train.py failed in the same way: death of rank 3 at train.py:40. It "
        "is unknown whose fault this is. A retry will not help until something is changed.\n"
    )


@pytest.mark.parametrize(
    ("one", "other", "where", "is_same"),
    [
        (f"{FULL_GPU} 2.00 GiB", f"{FULL_GPU} 512.00 MiB", BACKWARD, True),
        ("KeyError: 'cat'", "KeyError: 'dog'", BACKWARD, True),
        ("ValueError: a cat has no label", "ValueError: a dog has no label", PLAIN, True),
        (f"{FULL_GPU} 2.00 GiB", ODD, PLAIN, False),
        ("RuntimeError: the warp is off", ODD, BACKWARD, False),
    ],
)
def test_ranks_and_attempts_agree_on_what_is_the_same_error(one, other, where, is_same):
    attempts = [raising(text, where=where) for text in (one, other)]
    assert bool(documents_of(*attempts)[-1]["repeat_of"]) is is_same
    both = raising(one, where=where)
    both.ranks[0].failure, both.ranks[0].exit.code = Failure(other, NOW - 4.5, where), 1
    assert bool(judge(both).fault.alike) is is_same


def test_another_failure_in_between_starts_the_count_anew():
    attempts = raising(ODD), raising(ODD), raising(ODD, where=SLEEP), raising(ODD)
    documents = documents_of(*attempts)
    assert [each["retry"] for each in documents] == ["unknown"] * 4
    assert [bool(each["repeat_of"]) for each in documents] == [False, True, False, True]


@pytest.mark.parametrize(
    ("steps", "ran_s", "retry"),
    [
        ((None, None, None), 20, "no"),
        ((500, 500, 501), 9000, "no"),
        ((None, 40, 41), 20, "no"),
        ((510, 490, 520), 20, "no"),
        ((50, 100, 150), 20, "yes"),
        ((10, 11, 12), 9000, "yes"),
        ((100, 90, 5000), 20, "yes"),
        ((None, None, 5000), 20, "yes"),
        ((900, 300, 700), 9000, "yes"),
        ((None, None, None), 9000, "yes"),
    ],
)
def test_a_third_failed_download_is_no_only_if_the_job_gets_nowhere(steps, ran_s, retry):
    attempts = [raising(DOWNLOAD, step=step, ran_s=ran_s) for step in steps]
    assert answer(*attempts) == ("network", retry)


@pytest.mark.parametrize(
    ("epochs", "step", "retry"),
    [((3, 17, 40), 499, "yes"), ((3, 3, 4), None, "yes"), ((3, 3, 3), 499, "no")],
)
def test_a_job_that_fails_at_the_end_of_ever_later_epochs_gets_further(epochs, step, retry):
    attempts = [raising(DOWNLOAD, step=step, ran_s=9000) for _ in epochs]
    for attempt, epoch in zip(attempts, epochs, strict=True):
        for each in attempt.ranks:
            each.process.counters += (LoopCounter("train", "epoch", epoch, NOW - 60, True, True),)
    assert answer(*attempts) == ("network", retry)


@pytest.mark.parametrize(
    ("text", "culprits", "expected"),
    [
        (ODD, (2, 3, 2), ("machine", "elsewhere", "n1")),
        (ODD, (2, 3), ("unknown", "unknown")),
        (ODD, (3, 3, 3), ("unknown", "no")),
        (ODD, (2, 1, 3), ("unknown", "no")),
        (BUG, (2, 3, 2), ("code", "no")),
        (ECC, (3, 3, 3), ("machine", "elsewhere", "n1")),
    ],
)
def test_an_unexplained_failure_that_follows_a_node_is_the_machines(text, culprits, expected):
    assert answer(*(raising(text, culprit=each) for each in culprits)) == expected


@pytest.mark.parametrize("later_s", [0.05, 1.1])
def test_a_node_is_not_suspected_for_being_the_first_to_raise_what_others_raise_too(later_s):
    attempts = [raising(ODD, culprit=each) for each in (2, 3, 2)]
    for other in (each.ranks[0] for each in attempts):
        other.failure, other.exit.code = Failure(ODD, NOW - 5.2 + later_s, PLAIN), 1
    assert answer(*attempts) == ("unknown", "no")


@pytest.mark.parametrize(
    ("code", "expected"), [(3, ("unknown", "unknown")), (-11, ("machine", "elsewhere", "n1"))]
)
def test_a_signal_that_follows_a_node_is_the_machines_but_an_exit_code_is_not(code, expected):
    attempts = [raising(ODD, culprit=each) for each in (2, 3, 2)]
    for each in (each for attempt in attempts for each in attempt.ranks if each.failure):
        each.failure, each.exit.code = None, code
    assert answer(*attempts) == expected


def test_the_only_node_of_a_job_is_not_suspected_for_having_every_failure():
    attempts = [raising(ODD, culprit=each) for each in range(3)]
    for each in (each for attempt in attempts for each in attempt.ranks):
        each.node = "n0"
    assert answer(*attempts) == ("unknown", "no")


def test_the_attempts_in_a_log_are_read_together(tmp_path):
    (tmp_path / "job.log").write_text(log("torchrun_segfault") * 3)
    first, *later = incidents_in(tmp_path / "job.log")
    assert [each["repeat_of"] for each in later] == [first["id"]] * 2
    assert [each["retry"] for each in (first, *later)] == ["unknown", "unknown", "no"]


def test_an_attempt_is_of_the_launch_that_any_of_its_launchers_is_of():
    launches = Launches()
    first = launches.join("b", launches.join("a", None))
    assert launches.join("b", launches.join("replacement", None)) is first
    assert launches.join("replacement", None) is first
    assert launches.join("other", None) is not first


def test_a_crash_is_explained_by_the_xid_just_before_it_and_not_by_an_old_one():
    crashed = exited(-11, 5)
    crashed.gpus = (gpu("idle", 5, xids=(Xid(74, NOW - 3000), Xid(48, NOW - 6))),)
    evidence = job(crashed, exited(-15, 3))
    assert error_of(judge(evidence).fault, evidence) is XIDS[48]


@pytest.mark.parametrize(("xid_age_s", "is_blamed"), [(101, True), (3000, False)])
def test_a_fatal_xid_explains_the_stall_of_a_rank_whose_stack_is_unreadable(xid_age_s, is_blamed):
    gpus = (gpu("idle", 100, xids=(Xid(48, NOW - xid_age_s),)),)
    unreadable = rank(None, 100, gpus=gpus, process={"stack_error": "denied"})
    fault = judge(job(unreadable, rank(BARRIER, 100, on="spinning"))).fault
    assert (fault.cause == "gpu") is is_blamed
