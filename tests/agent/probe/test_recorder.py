"""When the probe switches Flight Recorder on, and when it must leave a record unread."""

import subprocess
import sys

import pytest

from support.probes import TORCH_TABLES, answer, find_python, heavy, link_to, probed, uncaught
from support.programs import until

NEW, OLD = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
PRINT_SIZES = f"""
import ctypes
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print({{name: int(size) for name in {(NEW, OLD)} for size in [getenv(name.encode())] if size}})
"""
"""Prints the variables as torch's C++ would read them."""


def with_torch(folder, release, **variables):
    (folder / "torch").mkdir()
    (folder / "torch/version.py").write_text(f"__version__ = '{release}.0+cu128'\n")
    return probed(PYTHONPATH=str(folder), **variables)


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize(
    ("release", "variables", "script", "sizes"),
    [
        ("2.11", {}, "", {}),
        ("2.16", {}, f"os.environ['{OLD}'] = '7'", {OLD: 7}),
        ("2.10", {}, "", {NEW: 2000}),
        ("2.10", {}, f"os.environ['{OLD}'] = '7'", {OLD: 7}),
        ("2.9", {}, f"os.environ.setdefault('{NEW}', '7')", {NEW: 7}),
        ("2.9", {OLD: "7"}, "", {OLD: 7}),
        ("2.3", {}, "", {}),
        ("2.4", {}, "", {OLD: 2000}),
        ("2.6", {}, "", {OLD: 2000}),
        ("2.6", {}, f"os.environ.setdefault('{OLD}', '7')", {OLD: 7}),
        ("2.6", {NEW: "0"}, "", {NEW: 0, OLD: 0}),
    ],
)
def test_a_size_is_set_only_where_needed_and_the_jobs_own_wins(
    tmp_path, release, variables, script, sizes, in_child
):
    command = [sys.executable, "-c", f"import os; {script}{PRINT_SIZES}"]
    if in_child:
        command[2:] = "import subprocess, sys; subprocess.run(sys.argv[1:])", *command
    output = subprocess.check_output(command, env=with_torch(tmp_path, release, **variables))
    assert output.decode() == f"{sizes}\n"


def rank(start, release, more="", **options):
    source = f"""{TORCH_TABLES}
sys.modules["torch"].__version__ = "{release}.0"
def dump():
    print("dumped")
    return pickle.dumps(dict(version="2.10", entries=[]))
{more}
print("ready"); exec(input())
"""
    child = start(source, **{"env": probed()} | options)
    return child, link_to(child.pid)


@pytest.mark.parametrize(
    ("release", "is_found", "has_calls"),
    [("2.11", True, True), ("2.10", True, True), ("2.10", False, False)],
)
def test_an_empty_record_counts_only_if_torch_records(
    start, tmp_path, release, is_found, has_calls
):
    environment = with_torch(tmp_path, release) if is_found else probed()
    assert answer(rank(start, release, env=environment)[1]).record.has_calls == has_calls


def test_a_torch_whose_dump_cannot_be_used_is_not_asked_for_one(start):
    child, link = rank(start, "2.3")
    link.follow()
    answer(link)
    assert child.communicate("\n")[0] == ""


def test_a_torch_whose_dump_cannot_be_used_is_named(start):
    link = rank(start, "2.3")[1]
    link.follow()
    assert "torch 2.3.0 is too old" in until(lambda: link.facts.calls_error)


GRAPHS = """
class Base:
    has_ended = False
    def pool(self): return (0, 1) if self.has_ended else 1 / 0
class Graph(Base): pass
class LibrarysGraph(Graph):
    def pool(self): print("the probe has called the job's code")
sys.modules["torch._C"]._CUDAGraph = Base
finished, graph = Graph(), LibrarysGraph()
finished.has_ended = True
"""


def test_a_record_is_read_only_once_every_capture_has_ended(python, start):
    child, link = rank(start, "2.13", GRAPHS, python=python)
    assert "capturing a CUDA graph" in answer(link).error
    print("graph.has_ended = True; print('ended'); input()", file=child.stdin, flush=True)
    assert child.stdout.readline() == "ended\n"
    assert answer(link).record.has_calls
    assert child.communicate("\n")[0] == "dumped\n"


def test_a_rank_that_fails_inside_a_capture_does_not_read_its_record(start):
    child, link = rank(start, "2.13", GRAPHS, stderr=subprocess.DEVNULL)
    until(link.has_answered.is_set)
    assert child.communicate("1 / 0\n")[0] == ""
    assert uncaught(link).text.startswith("ZeroDivisionError")


DRIVER = """
static __thread int mode;
int present_mode(void) { return mode; }
int cuThreadExchangeStreamCaptureMode(int *other) {
    int former = mode;
    mode = *other;
    *other = former;
    return 0;
}
"""


def test_cuda_is_told_that_the_reading_concerns_no_capture(start, tmp_path):
    library = tmp_path / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    more = f"""import ctypes; driver = ctypes.CDLL("{library}")
dump = lambda: print(driver.present_mode())"""
    child, link = rank(start, "2.13", more)
    answer(link)
    assert child.stdout.readline() == "2\n"


@pytest.mark.parametrize("version", heavy("3.14t"))
def test_no_frames_are_read_where_there_is_no_gil(start, version):
    more = """touched = []
sys.addaudithook(lambda name, _: name.startswith("sys._current") and touched.append(name))"""
    child, link = rank(start, "2.13", more, python=find_python(version))
    assert answer(link).record.groups
    assert child.communicate("print(touched)\n")[0] == "dumped\n[]\n"
