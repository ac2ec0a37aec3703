import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangwatch_agent.linux.kernel_log import KernelLog
from support.programs import seeded

KILL = "Killed process 4121 (pt_data_worker)"


def logged(text, header="3,901,1500000,-"):
    log = KernelLog("/nowhere")
    log.take(f"{header};{text}\n SUBSYSTEM=pci\n")
    return log


@pytest.mark.parametrize(
    "why",
    [
        "",
        "Out of memory: ",
        "Memory cgroup out of memory: ",
        "Out of memory (oom_kill_allocating_task): ",
    ],
)
def test_an_oom_kill(why):
    log = logged(f"{why}{KILL} total-vm:900kB, anon-rss:800kB, file-rss:0kB, UID:1000")
    assert list(log.kills) == [(1.5, 4121, why + KILL)]


@pytest.mark.parametrize(
    "text",
    [
        "NVRM: Xid (PCI:0000:3B:00): 79, pid=4121, name=python, GPU has fallen off the bus.",
        "NVRM: Xid (0000:3b:00): 79, GPU has fallen off the bus.",
        "NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 79, pid='<unknown>'",
    ],
)
def test_an_xid(text):
    assert list(logged(text).xids) == [(1.5, "0000:3b:00", 79)]


def test_an_xid_that_the_kernel_only_quotes_is_not_believed():
    assert not logged("traps: NVRM: Xid (0000:3b:00): 79, segfault at 0").xids


def test_a_line_written_by_a_program_is_not_believed():
    assert not logged(f"Out of memory: {KILL}", header="11,901,1500000,-").kills


@pytest.mark.parametrize(
    "text",
    [
        "python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0",
        "Out of memory: Kill process 4121 (python) score 900 or sacrifice child",
        f"oom-kill:constraint=CONSTRAINT_MEMCG,task_memcg=/user/{KILL},task=a,pid=9",
    ],
)
def test_other_lines_about_memory_name_no_victim(text):
    assert not logged(text).kills


def test_a_drifting_log_clock_does_not_misdate_a_new_kill():
    log, before = KernelLog(), time.monotonic()
    if not log.readable:
        pytest.skip("the kernel log is closed to this user")
    log.poll()
    for stamp in (1, 10**17):
        log.take(f"3,901,{stamp},-;{KILL}\n")
        assert before <= log.kills[-1].at <= time.monotonic()


@pytest.mark.parametrize("path", ["/nowhere", "/dev/null"])
def test_a_missing_or_stubbed_log_is_unreadable(path):
    log = KernelLog(path)
    log.poll()
    assert not log.readable


pieces = st.sampled_from(["Killed process ", "NVRM: Xid (0000:3b:00): ", " (", "7", "9" * 5000])


@seeded
@given(st.just("3,1,5") | st.text(), st.lists(pieces | st.text(), max_size=4).map("".join))
def test_whatever_is_taken_from_a_record_fits_the_protocol(header, text):
    log = logged(text, header)
    assert all(0 <= kill.pid < 1 << 32 and kill.at <= time.monotonic() for kill in log.kills)
    assert all(0 <= xid.code < 1 << 32 for xid in log.xids)
