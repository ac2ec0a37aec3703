"""Runs hanging jobs and keeps their stacks in tests/data/stacks/.

    PYTHONPATH=tests python -m launchers.capture [NAME...]

A fixture holds, for each group of ranks with the same stack, the main thread's frames, innermost
first, as [file, line, function]. The job's own frames add the line's text and the headers of the
blocks around it, outermost first.
"""

from __future__ import annotations

import ast
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from launchers.cases import CASES, FRAMEWORK_CASES, JOBS, Case
from launchers.launch import Job, interpreter, launch

STACKS = Path(__file__).parents[1] / "data" / "stacks"
STILL_FOR_S = 3.0

_NEUTRAL_PATHS = [
    (re.escape(str(JOBS)), "/home/user/job"),
    (r".*(/lib/python3\.\d+/site-packages)", r"/opt/env\1"),
    (r"(?!/opt/env/).*(/lib/python3\.\d+)", r"/opt/python\1"),
]
_BUNDLED = {"lightning_fabric"}  # Part of pytorch_lightning, with no version of its own.
_VERSIONS = """
import json, platform, sys
from importlib.metadata import version
print(json.dumps({"python": platform.python_version(), **{n: version(n) for n in sys.argv[1:]}}))
"""


def capture(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, launch(case, Path(folder)) as job:
        ranks = wait_until_still(job)
    packages = sorted(set(re.findall(r"site-packages/(\w+)/", json.dumps(ranks))) - _BUNDLED)
    versions = subprocess.check_output([interpreter(case.environment), "-c", _VERSIONS, *packages])
    groups = [
        {"ranks": [rank for rank, other in enumerate(ranks) if other == reading], **reading}
        for rank, reading in enumerate(ranks)
        if ranks.index(reading) == rank
    ]
    return {"versions": json.loads(versions), "groups": groups}


def wait_until_still(job: Job) -> list[dict[str, Any]]:
    pids = sorted(job.wait_for_ranks().items())
    last, since, deadline = None, 0.0, time.monotonic() + 60
    while time.monotonic() < deadline and job.process.poll() is None:
        try:
            ranks = [_read(psutil.Process(pid)) for _, pid in pids]
        except (psutil.NoSuchProcess, subprocess.CalledProcessError, IndexError):
            continue
        if ranks != last:
            last, since = ranks, time.monotonic()
        elif time.monotonic() - since > STILL_FOR_S:
            return ranks
        time.sleep(0.5)
    raise RuntimeError(f"the job did not hang:\n{job.log.read_text()}")


def _read(process: psutil.Process) -> dict[str, Any]:
    py_spy = Path(sys.executable).with_name("py-spy")
    command = [str(py_spy), "dump", "--json", "--nonblocking", "--pid", str(process.pid)]
    threads = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    # py-spy lists the newest thread first. A forked child has only the thread that forked it.
    main = next((t for t in threads if t["os_thread_id"] == process.pid), threads[-1])
    reading = {
        "wchan": Path(f"/proc/{process.pid}/wchan").read_text(),
        "frames": [_frame(frame) for frame in main["frames"]],
    }
    if workers := [child for child in process.children() if child.name() == "pt_data_worker"]:
        reading["workers"] = [_read(worker) for worker in workers]
    return reading


def _frame(frame: dict[str, Any]) -> list[Any]:
    file, line = frame["filename"], frame["line"]
    neutral = file
    for pattern, replacement in _NEUTRAL_PATHS:
        neutral = re.sub(f"^{pattern}", replacement, neutral)
    if Path(file).name != "<string>" and Path(file).parent.name == "bin":
        neutral = f"/opt/env/bin/{Path(file).name}"
    source = _source(Path(file), line) if Path(file).parent == JOBS else []
    return [neutral, line, frame["name"], *source]


def _source(file: Path, line: int) -> list[Any]:
    text = file.read_text()
    lines = [each.partition("  # ")[0] for each in text.splitlines()]
    headers: list[list[Any]] = []
    for node in ast.walk(ast.parse(text)):  # Breadth first, so outer blocks come first.
        if isinstance(node, ast.stmt) and node.lineno < line <= (node.end_lineno or 0):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                headers = []
            elif hasattr(node, "body"):
                starts = [node.lineno]
                for branch in (getattr(node, "orelse", []), getattr(node, "finalbody", [])):
                    if branch and branch[0].lineno <= line:
                        starts.append(branch[0].lineno - 1)
                headers += [[n, lines[n - 1]] for n in starts if lines[n - 1].endswith(":")]
    return [lines[line - 1], headers]


def _compact(fixture: dict[str, Any]) -> str:
    """JSON with one frame on each line."""

    def process(reading: dict[str, Any], indent: str) -> str:
        fields = []
        for key, value in reading.items():
            if isinstance(value, list) and key != "ranks":
                inner = indent + " "
                rows = [
                    process(row, inner) if isinstance(row, dict) else inner + json.dumps(row)
                    for row in value
                ]
                fields.append(f'"{key}": [\n' + ",\n".join(rows) + "]")
            else:
                fields.append(f'"{key}": {json.dumps(value)}')
        return indent + "{" + ", ".join(fields) + "}"

    return process(fixture, "") + "\n"


def main(names: list[str]) -> None:
    for case in [CASES[name] for name in names] or FRAMEWORK_CASES:
        (STACKS / f"{case.name}.json").write_text(_compact(capture(case)))
        print(f"captured {case.name}")


if __name__ == "__main__":
    main(sys.argv[1:])
