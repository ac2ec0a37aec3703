"""Scores `hangwatch analyze` and PyTorch's `torchfrtrace` on the dumps of capture_dumps.py.

usage: compare.py FOLDER [--only-hangwatch]

torchfrtrace cannot read gloo's dumps, so it is also given each of them rewritten in NCCL's form.
"""

import json
import pickle
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "gauntlet"))

from commands import run  # noqa: E402
from scenario import SCENARIOS, Scenario  # noqa: E402


def rewrite(folder, target, change):
    target.mkdir()
    for path in folder.iterdir():
        (target / path.name).write_bytes(pickle.dumps(change(pickle.loads(path.read_bytes()))))
    return target


def in_nccl_form(dump, size):
    """As ProcessGroupNCCL writes it. Every group of these scenarios has all ranks."""
    if "" not in dump["pg_config"]:  # Only gloo's own recorder leaves the groups unnamed.
        return dump
    ranks, names = str(list(range(size))), {"0": "default_pg", "1": "undefined"}
    dump["pg_config"] = {n: {"name": n, "desc": d, "ranks": ranks} for n, d in names.items()}
    for entry in dump["entries"]:
        name = entry["profiling_name"].removeprefix("gloo:")
        if name == "barrier":
            name = "all_reduce_barrier"
            entry.update(input_sizes=[[1]], input_dtypes=["Float"])
            entry.update(output_sizes=[[1]], output_dtypes=["Float"])
        if name == "all_gather":  # NCCL gathers into one tensor.
            entry["output_sizes"] = [[len(entry["output_sizes"]), *entry["output_sizes"][0]]]
            entry["output_dtypes"] = entry["output_dtypes"][:1]
        entry["profiling_name"] = f"nccl:{name}"
        entry["state"] = "completed" if entry["retired"] else "scheduled"
    return dump


def without_source(dump):
    """As on a machine that does not have the job's files."""
    frames = {id(frame): frame for entry in dump["entries"] for frame in entry["frames"]}
    for frame in frames.values():
        frame["filename"] = "/elsewhere" + frame["filename"]
    return dump


def score(scenario, ranks, line):
    """A dump shows where calls were made, so the origin is the line to name where there is one."""
    wanted = scenario.origins or scenario.lines
    has_rank = sorted(ranks) in [scenario.culprits, *scenario.or_culprits]
    has_line = "line" if line in wanted else "-" if wanted else "n/a"
    return f"{'rank' if has_rank else '-'} {has_line}"


def hangwatch(scenario, folder):
    done = run("hangwatch", "analyze", "--json", folder)
    [found] = json.loads(done.output)["incidents"]
    ranks = [culprit["rank"] for culprit in found["culprits"]]
    place = (found["origin"] if scenario.origins else next(iter(found["culprits"]), None)) or {}
    is_here = Path(place.get("file") or "").name == scenario.path.name
    is_same = found["kind"] == scenario.kind and found["cause"] in scenario.causes
    verdict = "" if is_same else f" {found['kind']}/{found['cause']}"
    line = place["line"] if is_here else None
    return f"{score(scenario, ranks, line)} {found['confidence']}{verdict} {done.cpu_s:.1f}s"


def torchfrtrace(scenario, folder):
    """By its first complaint: the ranks that it calls culprits or missing, and its stack trace."""
    done = run("torchfrtrace", folder)
    reports = done.output.split("internal record id")[1:]
    if not reports:
        error = (
            done.output.strip().rpartition("\n")[2].partition(":")[0] if done.code else "nothing"
        )
        return f"{error} {done.cpu_s:.1f}s"
    missing = re.search(r"missing ranks: \{(.*)\}", reports[0])
    ranks = re.findall(r"Culprit rank (\d+)", reports[0]) or re.findall(
        r"\d+", missing[1] if missing else ""
    )
    line = re.search(rf"{re.escape(scenario.path.name)}:(\d+)", reports[0])
    return f"{score(scenario, set(map(int, ranks)), line and int(line[1]))} {done.cpu_s:.1f}s"


def main(captures, *options):
    print("scenario | analyze | without source | JSON | NCCL's form | torchfrtrace | NCCL's form")
    for folder in sorted(Path(captures).iterdir()):
        scenario, saved = Scenario.read(SCENARIOS / f"{folder.name}.py"), folder / "pickle"
        with tempfile.TemporaryDirectory() as scratch:
            nccl = rewrite(saved, Path(scratch, "nccl"), partial(in_nccl_form, size=scenario.ranks))
            bare = rewrite(saved, Path(scratch, "bare"), without_source)
            cells = [hangwatch(scenario, each) for each in (saved, bare, folder / "json", nccl)]
            if "--only-hangwatch" not in options:
                cells += [torchfrtrace(scenario, each) for each in (saved, nccl)]
        print(folder.name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
