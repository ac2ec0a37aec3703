import os
import re
import time

import pytest

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.stacks import masked_files, source
from hangwatch_agent.stacks.source import SourceReader
from hangwatch_proto.frames.facts import object_id

TRAIN = """\
def fit(
    model,
):
    for step, batch in enumerate(loader):
        if step < 3:
            warm_up()
        elif step == 3:
            evaluate()
        else:
            try:
                # if this were code
                log(
                    loss, token="hunter22",
                )
            finally:
                results.put(step)
        with self.lock:
            worker.is_alive()

def other():
    elsewhere.put(1)
"""


class PatientReaderPool(ReaderPool):
    def read(self, key, reading, deadline_s=20):
        return super().read(key, reading, deadline_s)


@pytest.fixture
def train(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(TRAIN)
    return path


def new_sources(send_text=True):
    return SourceReader(PatientReaderPool(), Masker(), send_text=send_text)


def annotate(path, *lines, sources=None, pid=None, age_s=0, **options):
    frames = [RawFrame(str(path), line, "fit", {}, {}, {}) for line in lines]
    started_at = time.monotonic() - age_s
    return (sources or new_sources()).annotate(pid or os.getpid(), started_at, frames, **options)


def test_a_frame_gets_its_masked_line_and_the_conditions_that_led_there(train):
    (frame,) = annotate(train, 13)
    assert [(line, text.strip()) for line, text in frame.source] == [
        (4, "for step, batch in enumerate(loader):"),
        (5, "if step < 3:"),
        (9, "else:"),
        (13, 'loss, token="…",'),
    ]
    assert frame.facts.hands_to == (object_id("lock"), object_id("results"))
    assert (frame.facts.polls, frame.edited) == (True, False)
    assert frame.loop_variables == {"step", "batch"}


def test_without_source_no_text_of_the_file_is_kept_for_sending(train):
    lines = range(1, len(TRAIN.splitlines()) + 1)
    frames = annotate(train, *lines, sources=new_sources(send_text=False))
    assert frames == tuple(f._replace(source=(), exit_source=()) for f in annotate(train, *lines))
    sent = repr([frame._replace(file="", loop_variables=()) for frame in frames])
    assert frames[16].facts.call == "__enter__"
    assert not re.search(r"\b(?:hunter22|token|results|loader|loss)\b", sent)


def test_a_file_changed_since_the_start_is_marked(train):
    assert annotate(train, 6, age_s=60)[0].edited


def test_library_frames_get_source_only_where_innermost(tmp_path):
    path = tmp_path / "site-packages" / "library.py"
    path.parent.mkdir()
    path.write_text(TRAIN)
    assert [bool(frame.source) for frame in annotate(path, 6, 6, 8)] == [True, False, False]
    assert all(frame.source for frame in annotate(path, 6, 8, libraries=True))


def test_of_a_well_known_library_only_the_innermost_line_is_read(tmp_path, monkeypatch):
    path = tmp_path / "lib/python3.11/site-packages/torch/work.py"
    path.parent.mkdir(parents=True)
    path.write_text('if ready:\n    work.wait("for ever")  # Until it is done.\n')
    assert annotate(path, 2, libraries=True)[0].facts.blocks
    monkeypatch.delattr(source, "masked_file")
    (frame,) = annotate(path, 2, age_s=60)
    assert frame.source == ((2, '    work.wait("…")'),)
    assert frame.facts.wait == "collective" and frame.edited and not frame.facts.knows_function


def test_lines_are_counted_as_python_counts_them(train):
    train.write_bytes(
        b"\xef\xbb\xbfa = 1\r\n\x0c\r\nb = '\xe2\x80\xa8'\r\nif a:\r\n\tc = '\xff'\r\n"
    )
    assert [frame.source for frame in annotate(train, 1, 5)] == [
        ((1, "a = 1"),),
        ((4, "if a:"), (5, "    c = '\ufffd'")),
    ]


@pytest.mark.parametrize(
    ("name", "line"), [("train.py", 0), ("train.py", 99), ("<string>", 1), ("a\0b", 1), (".", 1)]
)
def test_a_frame_without_source_is_still_a_frame(train, name, line):
    path = train.parent / name
    assert [frame[:4] for frame in annotate(path, line)] == [(str(path), line, "fit", ())]


def test_a_worker_that_died_does_not_cost_the_others_their_source(train, start):
    dead, sources = start("print('ready')"), new_sources()
    dead.wait()
    assert not annotate(train, 6, sources=sources, pid=dead.pid)[0].source
    assert annotate(train, 6, sources=sources)[0].source


def test_a_file_that_was_too_slow_is_tried_again(train):
    class SlowOnce(PatientReaderPool):
        was_slow = False

        def read(self, key, reading):
            if self.was_slow:
                return super().read(key, reading)
            self.was_slow = True
            return super().read("slow", lambda: time.sleep(5), 0.01)

    sources = SourceReader(SlowOnce(), Masker(), send_text=True)
    assert not any(frame.source for frame in annotate(train, 6, 8, sources=sources))
    assert all(frame.source for frame in annotate(train, 6, 8, sources=sources))


def test_no_word_of_a_string_or_a_comment_is_taken_for_code(train):
    train.write_text(
        'def fit():\n    if ready:\n        run("""\nif correct:\n    with horse:\n'
        '        """, wait())  # battery.put(1)\n        done.put(1)\n'
    )
    frames = annotate(train, 5, 6, 7)
    assert [text.strip() for _, text in frames[1].source] == ["if ready:", '""", wait())']
    assert frames[2].facts.hands_to == (object_id("done"),)
    assert not any(word in repr(frames) for word in ("correct", "horse", "battery"))


def test_a_harmless_place_does_not_show_a_secret_that_the_job_was_given(train):
    train.write_text('table["opensesame"].wait()\n')
    sources = SourceReader(PatientReaderPool(), Masker(["opensesame"]), send_text=True)
    assert annotate(train, 1, sources=sources)[0].source == ((1, 'table["***"].wait()'),)


def test_an_exception_does_not_repeat_a_secret_that_the_source_spells_out(train):
    train.write_text(
        'DB_PASSWORD = "correct horse"\nIMAGE_KEY = "pixel_values"\nload("shard.tar")\n'
        'if not token: raise AuthError("was refused")\n'
    )
    frames = [RawFrame(str(train), 3, "fit", {}, {}, {})]
    text = "OSError: correct horse was refused for pixel_values in shard.tar"
    masked = new_sources().mask_exception(os.getpid(), time.monotonic(), text, frames)
    assert masked == text.replace("correct horse", "***")


def test_a_file_is_tokenized_once_for_all_jobs_and_again_when_it_changes(train, monkeypatch):
    masked, mask_code = [], masked_files.mask_code
    monkeypatch.setattr(masked_files, "mask_code", lambda x: masked.append(x) or mask_code(x))
    train.write_text(f"{TRAIN}# {train}\n")
    assert annotate(train, 6, 13) == annotate(train, 6, 13)
    assert len(masked) == 1
    train.write_text(f"changed()  # {train}\n")
    assert annotate(train, 1)[0].source == ((1, "changed()"),)


def test_only_the_start_of_a_huge_file_is_tokenized(train):
    train.write_text(f"first()\n# {'x' * masked_files.MASKED_BYTES}\nlast()\n")
    assert [frame.source for frame in annotate(train, 1, 3)] == [((1, "first()"),), ()]


def test_once_a_stack_has_cost_too_much_only_its_lines_are_read(train, monkeypatch):
    monkeypatch.setattr(source, "_PARSING_CPU_S", 0)
    (frame,) = annotate(train, 16)
    assert (frame.facts.call, frame.facts.knows_function) == ("put", False)
