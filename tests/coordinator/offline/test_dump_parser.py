"""Properties of the reader of py-spy dumps."""

import contextlib
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.model.saved import SNAPSHOT_AT
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.offline.archives import Content
from hangwatch_coordinator.offline.errors import DumpError
from hangwatch_coordinator.offline.py_spy.job import job_of
from hangwatch_coordinator.offline.py_spy.reader import StackDumpReader
from hangwatch_coordinator.offline.text import blocks
from hangwatch_proto.errors import HangwatchError
from support.saved_dumps import LOG_LINES, as_json, as_text, stacks_of

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def parse(data):
    reader = StackDumpReader()
    for block in blocks(Content("dump", io.BytesIO(data))):
        reader.read(block)
    return reader.result(is_log=False)


frames = st.tuples(
    st.sampled_from(["step", "<module>", "<lambda>", "__call__", "größe", "Thread", "rank"]),
    st.sampled_from(["a.py", "my dir/a (1).py", "/x:y/a.py", "<frozen runpy>", "torch/_tensor.py"]),
    st.integers(1, 99_999),
)
jobs = st.lists(st.lists(frames, min_size=1, max_size=5), min_size=1, max_size=4)


@seeded
@given(
    jobs,
    st.sampled_from([as_text, as_json, lambda pid, stack: as_text(pid, stack, step=3)]),
    st.sampled_from(["{}: ", "{:4}: ", "node{}: ", "[1,{}]<stdout>:", "[rank{}]: "]),
    st.sampled_from(["\n", "\r\n", "\x1b[0m\n", "  \n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    st.randoms(use_true_random=True),
)
def test_every_frame_survives_any_interleaving(stacks, dump, prefix, ending, encoding, random):
    waiting = {n: dump(500 + n, stack).splitlines() for n, stack in enumerate(stacks)}
    lines = []
    while waiting:
        n = random.choice(sorted(waiting))
        if random.random() < 0.2:
            lines.append(random.choice(["", prefix.format(n)]) + random.choice(LOG_LINES))
        lines.append(prefix.format(n) + waiting[n].pop(0))
        if not waiting[n]:
            del waiting[n]

    processes, _ = parse(ending.join(lines).encode(encoding))

    found = [
        (process.pid, [(f.function, f.file, f.line) for f in thread.frames])
        for process in processes
        for thread in process.threads
        if thread.id == process.pid
    ]
    assert sorted(found) == list(enumerate(stacks, 500))


SAMPLES = [
    "".join(dump(500 + n, stack) for n, stack in enumerate(stacks_of("ddp_uneven"))).encode()
    for dump in (as_text, as_json)
]
splinters = st.binary(max_size=4) | st.sampled_from([b"\n", b"null", b"[]", b"-1", b"\n0: ", b"{}"])


@settings(seeded, max_examples=400)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 200), splinters), min_size=1, max_size=4),
)
def test_a_damaged_dump_is_refused_or_diagnosed_without_certainty(data, edits):
    for share, length, splinter in edits:
        at = int(share * len(data))
        data = data[:at] + splinter + data[at + length :]
    with contextlib.suppress(DumpError, HangwatchError):
        snapshot = diagnose(job_of(parse(data)[0]), Thresholds(), SNAPSHOT_AT)
        assert snapshot.fault.confidence != "certain"
        assert len({rank.rank for rank in snapshot.job.ranks}) == snapshot.job.world_size
