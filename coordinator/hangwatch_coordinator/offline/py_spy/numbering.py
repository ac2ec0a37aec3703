"""Works out a dump's host and rank from its file name and labels, since py-spy does not say."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from hangwatch_coordinator.model.saved import BY_ORDER
from hangwatch_coordinator.offline.file_names import EXTENSIONS, RANK, spelled_rank
from hangwatch_coordinator.offline.files import natural
from hangwatch_coordinator.offline.py_spy.dumps import DumpedProcess
from hangwatch_coordinator.offline.py_spy.streams import OTHER_PREFIX
from hangwatch_proto import limits

_TASK = re.compile(r"(?:default)?(\d{1,7})", re.A)
_BRACKETED = re.compile(r"\[(\d{1,7})\]")
_HOST = re.compile(r"(?<![a-z])(?:node|host|worker|master|pod|nid)[-_]?\d+", re.I)
_FILLER = re.compile(
    r"(?<![a-z])(?:py-?spy|dumps?|stacks?|traces?|pid|proc(?:ess)?)(?![a-z])", re.I
)


class Placement(NamedTuple):
    """Holds what the file name, prefix or heading of a dump says about whose it is."""

    node: str
    """Empty if unknown."""
    rank: int | None
    """Spelled out, as in `rank3.txt` or `[rank3]:`."""
    task: int | None
    """A bare number before its lines: a rank, or a node that has several."""
    stem: str
    prefix: str = ""
    """What else stands before its lines."""


Located = tuple[DumpedProcess, Placement]


def locate(process: DumpedProcess) -> Placement:
    """Return what the labels and the file name of a dump say about its host and rank."""
    path, node, rank, task = PurePath(process.file), "", None, None
    prefix = ""
    for label in process.labels:
        if label.startswith(OTHER_PREFIX):
            prefix, spelled, host = label, RANK.search(label), _HOST.search(label)
            rank = int(spelled[1]) if spelled else rank
            task = int(bare[1]) if (bare := _BRACKETED.fullmatch(label, 1)) else task
            node = node or (host[0] if host else "")
        elif EXTENSIONS.search(label):
            path = PurePath(label)
        elif number := _TASK.fullmatch(label):
            task = int(number[1]) if int(number[1]) != process.pid else task
        elif label.lower().startswith("rank") and (spelled := RANK.match(label)):
            rank = int(spelled[1])
        else:  # kubectl writes pod/NAME/CONTAINER.
            node = node or label.removeprefix("pod/").partition("/")[0]
    stem = EXTENSIONS.sub("", path.name)
    rank = spelled_rank(path) if rank is None else rank
    node = node or _host_in(stem, process.pid) or _host_in(path.parent.name, 0)
    return Placement(node, rank, task, stem, prefix)


def _host_in(name: str, pid: int) -> str:
    """Return the host in a name such as `HOST-PID` or `node7`, or else an empty string."""
    bare, found = re.subn(rf"(?<=[-_.]){pid}$", "", name) if pid else (name, 0)
    bare = _FILLER.sub("", RANK.sub("", bare)).strip("-_. ")
    if found and bare[:1].isalpha():
        return bare
    return host[0] if (host := _HOST.search(name)) else ""


def _rank_local(process: DumpedProcess, _: Placement) -> int | None:
    return next((t.rank_local for t in process.threads if t.rank_local is not None), None)


def _number_in_name(_: DumpedProcess, placement: Placement) -> int | None:
    numbers = re.findall(r"\d+", placement.stem)
    return int(numbers[0]) if len(numbers) == 1 and not placement.node else None


# Each with whether it is believed only if it counts from 0 without a gap.
_SOURCES: list[tuple[str, Callable[[DumpedProcess, Placement], int | None], bool]] = [
    ("command lines", lambda process, _: process.rank_option, False),
    ("file names and labels", lambda _, placement: placement.rank, False),
    ("`rank` variables", _rank_local, True),
    ("line prefixes", lambda _, placement: placement.task, False),
    ("`--local-rank` options", lambda process, _: process.local_rank_option, True),
    ("file names", _number_in_name, True),
]


def number(ranks: Sequence[Located]) -> tuple[list[int], str]:
    """Return a rank number for each process, and the first source that tells all of them apart."""
    for name, source, must_count in _SOURCES:
        found = [source(process, placement) for process, placement in ranks]
        numbers = [n for n in found if n is not None and 0 <= n < limits.WORLD_SIZE]
        if len(set(numbers)) == len(ranks) and not (must_count and max(numbers) >= len(ranks)):
            return numbers, name

    def order(index: int) -> tuple[list[tuple[str, int]], int, int, int]:
        process, placement = ranks[index]
        local = process.local_rank_option or placement.rank or 0
        return natural(placement.node + placement.prefix), placement.task or 0, local, index

    position = {index: at for at, index in enumerate(sorted(range(len(ranks)), key=order))}
    return [position[index] for index in range(len(ranks))], BY_ORDER
