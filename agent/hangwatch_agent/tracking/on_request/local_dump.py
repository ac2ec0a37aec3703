"""Stacks written on the node itself, for when no coordinator can be reached."""

import logging
import secrets
import time
from pathlib import Path

from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_proto.state import make_private_dir, write_private

log = logging.getLogger(__name__)

_KEPT_FILES = 50


def save_stacks(job: LocalJob, state_dir: Path, why: str) -> None:
    """Save a job's stacks in py-spy's text form, under a name that the job cannot choose."""
    lines = []
    for number, rank in sorted(job.ranks.items()):
        main = rank.process.main
        lines.append(f"Process {rank.pid}: {_one_line(job.name)} --rank {number}")
        if rank.death:
            ending, oom = rank.death.ending, rank.death.oom
            verdict = oom.verdict.name.lower()
            lines.append(f"Exit code: {ending.code}. OOM kill: {verdict}. {_one_line(oom.proof)}")
        state = "active" if rank.process.state == "R" else "idle"
        lines.append(f'Thread {rank.pid} ({state}): "MainThread"')
        lines += [_one_line(f"    {f.function} ({f.file}:{f.line})") for f in main.stack or ()]
        lines.append("")
    try:
        folder = make_private_dir(state_dir / "local")
        path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}.txt"
        write_private(path, "\n".join(lines).encode())
        for old in sorted(folder.glob("*.txt"))[:-_KEPT_FILES]:
            old.unlink(missing_ok=True)
    except OSError as error:
        log.warning("%s %s, and its stacks cannot be saved: %s", job.name, why, error)
    else:
        log.warning(
            "%s %s, with no coordinator to tell. See: hangwatch analyze %s", job.name, why, path
        )


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
