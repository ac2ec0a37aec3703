"""What `status` says of GPUs that give no reading, and of the step and the phase."""

from dataclasses import replace

from hangwatch_coordinator.export.status import job_document
from hangwatch_coordinator.model.evidence import Memory
from hangwatch_coordinator.model.timing import Balance, Pace
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.status_text import status_lines
from support.evidence import BACKWARD, GUARDED, ITEM, NOW, gpu, job, judge, own, rank, stack, words


def test_status_says_why_a_gpu_gives_no_reading():
    shared = [rank(ITEM, 0, gpus=(gpu("no_reading", 0, error="it is shared"),)) for _ in range(2)]
    evidence = job(*shared, rank(ITEM, 0, gpu_error="it is unlisted"), rank(ITEM, 0, on="idle"))
    document = job_document(judge(evidence), [], Pace(), NOW)
    text = plain(status_lines([document]))
    assert "No GPU reading of ranks 0-1: it is shared." in text
    assert "No GPU reading of rank 2: it is unlisted." in text
    assert document["ranks"][3]["gpu_error"] is None


def test_status_says_what_the_step_is_how_old_and_each_ranks_phase():
    saving = rank(stack(own(5, "torch.save(state, path)", function="save")), 0, step=7)
    ranks = saving, rank(ITEM, 0, step=7), rank(ITEM, 0, step=7, main={"confirmed_at": NOW - 12})
    ranks[2].process.counters[0].changed_at = NOW - 12
    document = job_document(judge(job(*ranks)), [], Pace(), NOW)
    assert (
        "Phase: save on rank 0, train on rank 1. STEP is `step` in train(), as read up to 12 s ago."
    ) in " ".join(plain(status_lines([document])).split())


def test_status_explains_the_columns_of_percentages_that_it_shows():
    document = job_document(judge(job(rank(ITEM, 0), rank(ITEM, 0))), [], Pace(), NOW)
    assert "WAIT" not in plain(status_lines([document]))
    document["ranks"][0]["wait_percent"] = 40
    text = plain(status_lines([document]))
    assert "WAIT is time spent waiting for other ranks." in text and "DATA" not in text


def test_a_rank_that_has_ended_does_not_show_its_gpus_last_reading():
    document = job_document(judge(job(rank(ITEM, 0, on="spinning"))), [], Pace(), NOW)
    assert "100%" in plain(status_lines([document]))
    document["ranks"][0]["activity"] = "gone"
    assert "100%" not in plain(status_lines([document]))


def pace_text(pace):
    document = job_document(judge(job(rank(ITEM, 0), rank(ITEM, 0))), [], pace, NOW)
    return " ".join(plain(status_lines([document])).split())


def test_status_gives_the_age_of_a_rate_that_is_not_current():
    assert "4.9 steps a second." in pace_text(Pace(steps_per_second=4.9, measured_at=NOW - 1))
    old = Pace(steps_per_second=0.25, measured_at=NOW - 31)
    assert "4 s a step (31 s ago)." in pace_text(old)


def test_time_is_called_lost_only_if_some_rank_is_to_blame():
    assert "30% of the time is lost waiting for rank 1." in pace_text(Pace(Balance(0.3, (1,))))
    assert "30% of the time goes to communicating" in pace_text(Pace(Balance(0.3)))
    assert "spend 40% of their time waiting for their DataLoaders" in pace_text(Pace(loading=0.4))


def test_status_and_the_report_say_why_calls_have_no_record():
    reason = "torch 9.0 has no Flight Recorder for the backend new"
    evidence = job(*(rank(where, calls_error=reason) for where in (BACKWARD, BACKWARD, GUARDED)))
    document = job_document(judge(evidence), [], Pace(), NOW)
    assert document["ranks"][0]["calls_error"] == reason
    text = " ".join(plain(status_lines([document])).split())
    assert f"Calls of ranks 0-2 go unrecorded: {reason}." in text
    assert f"Calls of ranks 0-2 go unrecorded: {reason}." in words(evidence).observed[-1]


def test_status_gives_the_age_of_old_readings_of_gpus_and_memory():
    def text_after(seconds):
        evidence = job(rank(ITEM, 0, on="computing"), memory=Memory("host", 4096, 1024))
        return plain(status_lines([job_document(judge(evidence), [], Pace(), NOW + seconds)]))

    assert "ago" not in text_after(4)
    assert "GPU was read up to 28 s ago. RSS was read up to 28 s ago." in text_after(28)
    assert "Free memory: 3 KiB of 4 KiB (host) on gpu-01 (28 s ago)." in text_after(28)


def test_a_gpus_reading_from_before_a_wait_is_marked_and_left_out_of_the_table():
    diagnosis = judge(job(rank(ITEM, 0, gpus=(replace(gpu("computing", 60), active_at=NOW - 4),))))
    waiting = diagnosis.assessments[0]._replace(activity="waiting", since=NOW - 3)
    document = job_document(replace(diagnosis, assessments=[waiting]), [], Pace(), NOW)
    (reading,) = document["ranks"][0]["gpus"]
    assert (reading["age_s"], reading["is_before_standstill"]) == (4, True)
    assert "320 W" not in plain(status_lines([document]))
