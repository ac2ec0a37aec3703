"""The probe's samples and dumps, which stand in for py-spy's."""

import os
import sys
import time

from hangwatch_agent.linux.job_files import read_as_job
from hangwatch_agent.stacks import pyspy
from support.probes import TORCH_TABLES, link_to, outcome, probed, resume
from support.programs import running, until

THREADS = """
import queue, threading, time
def feed(batches, own): threading.Event().wait()
def consume(batches): batches.get()
def train(path, group=None):
    step, large, negative, zero, huge, flag = 7, (1 << 40) + 5, -300, 0, 1 << 70, True
    batches, captured = queue.Queue(), 11
    for name, target, arguments in ("feeder", feed, [object()]), ("consumer", consume, []):
        threading.Thread(target=target, args=[batches, *arguments], name=name, daemon=True).start()
    while not batches.not_empty._waiters: time.sleep(0.01)
    for item in (path + "a", path + "b", "é/a", "é/b", "数据一", "数据二", [1], [2], 1.5, 2.5, 0):
        print("ready"); input()
    return lambda: captured
train("secret")
"""


def dump_of(link):
    return until(lambda: link.dump(20)).threads


def test_a_dump_has_the_integers_of_the_main_thread_and_none_of_its_texts(python, start):
    child = start(THREADS, python=python, env=probed())
    main = dump_of(link_to(child.pid))[0]
    frame = main.frames[0]
    assert (main.id, main.name, frame.function) == (child.pid, "MainThread", "train")
    assert frame.integers == {
        "step": 7, "large": (1 << 40) + 5, "negative": -300, "zero": 0, "captured": 11
    }  # fmt: skip
    assert frame.hashes["group"] == hash("None")
    assert "secret" not in repr(main)


def test_a_dump_shows_which_threads_share_an_object(python, start):
    main, feeder, consumer = dump_of(link_to(start(THREADS, python=python, env=probed()).pid))
    assert (feeder.name, consumer.name) == ("feeder", "consumer")
    (fed,) = (frame.objects for frame in feeder.frames if frame.function == "feed")
    (awaited,) = (frame.objects["self"] for frame in consumer.frames if frame.function == "get")
    assert fed == {"batches": awaited} == {"batches": main.frames[0].objects["batches"]}


def test_each_item_of_a_loop_has_its_own_hash_and_idle_threads_stay_the_same(python, start):
    child = start(THREADS, python=python, env=probed())
    link, hashes = link_to(child.pid), set()
    first = dump_of(link)
    for _ in range(10):
        hashes.add(dump_of(link)[0].frames[0].hashes["item"])
        resume(child)
        child.stdout.readline()
    assert len(hashes) == 10
    assert dump_of(link)[2] is first[2]


def test_a_dump_has_the_threads_and_lines_that_py_spy_finds(start):
    def outline(threads):
        return {(t.id, t.name, t.handle): [frame[:3] for frame in t.frames] for t in threads}

    child = start(THREADS, env=probed())
    ours = outline(dump_of(link_to(child.pid)))
    theirs = outline(pyspy.dump(child.pid))
    if sys.version_info >= (3, 11):  # Before that, py-spy does not know the ids.
        assert ours.items() <= theirs.items()
    assert all(stack in theirs.values() for stack in ours.values())


def test_a_process_that_holds_the_gil_gives_no_dump_and_is_silent(start):
    source = "import ctypes; print('ready'); input(); ctypes.PyDLL(None).pause()"
    child = start(source, env=probed())
    link = link_to(child.pid)
    link.follow()
    dump_of(link)
    resume(child)
    until(lambda: link.dump(0.3) is None and link.facts.is_silent(time.monotonic()))


ALTERNATES = """
def forward(): time.sleep(0.06)
def backward(): time.sleep(0.02)
def train():
    print("ready")
    while True:
        forward()
        backward()
        group.sequence += 1
train()
"""


def samples_of(link, count):
    samples = []
    until(lambda: samples.extend(link.facts.take_samples()) or len(samples) >= count)
    return samples


def test_samples_are_whole_stacks_and_each_agent_can_read_them(python, start):
    child = start(TORCH_TABLES + ALTERNATES, python=python, env=probed())
    for link in link_to(child.pid), link_to(child.pid):
        link.follow()
        link.sample_fast(20)
        stacks = [tuple(place.function for place in each.stack) for each in samples_of(link, 60)]
        forward, backward = ((name, "train", "<module>") for name in ("forward", "backward"))
        assert stacks.count(forward) > stacks.count(backward) > 0


def test_samples_go_on_when_the_numbering_of_stacks_starts_anew(start):
    source = """
sys.modules["hangwatch_probe.samples"]._MAX_STACKS = 3
print("ready")
while True:
    group.sequence += 1
    exec(compile("time.sleep(0.02)", str(group.sequence), "exec"))
"""
    link = link_to(start(TORCH_TABLES + source, env=probed()).pid)
    link.follow()
    link.sample_fast(20)
    files = [each.stack[0].file for each in samples_of(link, 100) if len(each.stack) == 2]
    assert len(set(files)) > 20
    assert files == sorted(files, key=int)


def test_the_thread_that_the_agent_names_is_sampled_until_it_ends(python, start):
    source = """
import threading
def train(step=7): print("ready"); input()
threading.Thread(target=train).start()
time.sleep(99)
"""
    child = start(TORCH_TABLES + source, python=python, env=probed())
    link = link_to(child.pid)
    link.follow()
    handle = dump_of(link)[1].handle
    link.sample_thread(handle)
    until(lambda: link.facts.sampled_thread == handle and link.facts.steps)
    assert link.facts.batches[-1].samples[-1].stack[0].function == "train"
    assert link.facts.steps[0][:3] == ("train", "step", 7)
    resume(child)
    until(lambda: link.facts.sampled_thread == 0)


def test_the_number_of_a_thread_may_arrive_in_parts_among_other_questions():
    source = """
        from hangwatch_probe.server import _Agent
        print(*map(_Agent(None).named_threads, [b"ss12", b"34op0o", b"o", b"f"]))
    """
    assert outcome(sys.executable, source, probed())[1] == "[] [1234, 0] [0] []\n"


def test_the_source_of_a_script_whose_path_is_not_utf_8_can_be_read(python, tmp_path):
    script = tmp_path / os.fsdecode(b"caf\xe9.py")
    with running(script, "print('ready'); input()", python=python, env=probed()) as child:
        (frame,) = dump_of(link_to(child.pid))[0].frames
        assert frame.file.encode().endswith(rb"caf\udce9.py")
        assert read_as_job(child.pid, frame.file)[0] == script.read_bytes()


def test_a_dump_has_the_present_object_of_a_thread_that_is_back_at_the_same_line(python, start):
    source = """
        import queue, threading, time
        def work(queues):
            for awaited in queues: awaited.get()
        def main(first, second):
            threading.Thread(target=work, args=[[first, second]], daemon=True).start()
            for each in first, second:
                while not each.not_empty._waiters: time.sleep(0.01)
                print("ready"); input(); each.put(0)
        main(queue.Queue(), queue.Queue())
    """
    child = start(source, python=python, env=probed())
    link = link_to(child.pid)
    for name in "first", "second":
        main, worker = dump_of(link)
        (frame,) = (frame for frame in worker.frames if frame.function == "work")
        assert frame.objects["awaited"] == main.frames[0].objects[name]
        resume(child)
        child.stdout.readline()


def test_a_sample_after_a_long_gap_does_not_stand_for_all_of_it(python):
    source = """
        import _thread
        from hangwatch_probe.samples import StackSampler
        sampler = StackSampler(_thread.get_ident())
        sampler.sample(0); sampler._sampled_at -= 3600; sampler.sample(0)
        print(sampler.message()["taken"][1][0])
    """
    assert outcome(python, source, probed()) == (0, "5000\n", "")


def test_the_samples_of_a_process_s_last_moments_are_sent_as_it_exits(python, start):
    program = """
import time
def last():
    while not (0.4 < time.monotonic() % 1 < 0.5): time.sleep(0.01)
    before_exit()
def before_exit(): time.sleep(0.45)
print("ready"); input()
last()
"""
    child = start(program, python=python, env=probed())
    link = link_to(child.pid)
    link.follow()
    until(lambda: link.facts.batches)
    link.sample_fast(10)
    resume(child)
    until(lambda: not link.is_connected)
    samples = [each for batch in link.facts.batches for each in batch.samples]
    assert "before_exit" in {each.stack[0].function for each in samples}
