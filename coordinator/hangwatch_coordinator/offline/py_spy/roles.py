"""Tells ranks from the launchers, workers and helpers that `pgrep python` finds as well."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Wait
from hangwatch_coordinator.offline.py_spy.processes import SavedProcess
from hangwatch_proto.frames.locations import signature_of


@dataclass
class SortedProcesses:
    """The dumped processes that are ranks, and the children of each."""

    ranks: list[SavedProcess] = field(default_factory=list)
    children: dict[SavedProcess, list[SavedProcess]] = field(
        default_factory=lambda: defaultdict(list)
    )
    guessed: set[SavedProcess] = field(default_factory=set)
    """Children whose dump does not say whose they are."""
    left_out: int = 0


def sort_out(processes: Sequence[SavedProcess]) -> SortedProcesses:
    """Return the processes that are ranks, and the children of each."""
    # `--subprocesses` prints a parent and its children together.
    by_pid = {(m.dumped.file, m.dumped.labels, m.process.pid): m for m in processes}
    parents = {
        m: by_pid.get((m.dumped.file, m.dumped.labels, m.dumped.parent_pid))
        for m in processes
        if m.dumped.parent_pid
    }
    has_started_ranks = any(
        _is_from_multiprocessing(m) and _wait(m) in WAITS_ON_PEERS for m in processes
    )
    starters = {parent for child, parent in parents.items() if _wait(child) in WAITS_ON_PEERS}
    found, children = SortedProcesses(), []

    def is_launcher(saved: SavedProcess) -> bool:
        if has_mark(saved.stack, Mark.LAUNCHER):
            return True
        started_ranks = saved in starters or (
            has_started_ranks and not _is_from_multiprocessing(saved)
        )
        return started_ranks and _wait(saved) is Wait.CHILD

    for saved in processes:
        parent = parents.get(saved)
        if _is_worker(saved):
            children.append(saved)
        elif is_launcher(saved) or has_mark(saved.stack, Mark.HELPER_PROCESS):
            found.left_out += 1
        elif parent and not is_launcher(parent) and not _is_peer_of(parent, saved):
            children.append(saved)
        else:
            found.ranks.append(saved)
    _adopt(found, children, parents)
    return found


def _adopt(
    found: SortedProcesses,
    children: list[SavedProcess],
    parents: dict[SavedProcess, SavedProcess | None],
) -> None:
    ranks = set(found.ranks)
    on_host: dict[object, list[SavedProcess]] = defaultdict(list)
    for rank in found.ranks:
        if _wait(rank) in (Wait.DATALOADER, Wait.CHILD, Wait.FUTURE):
            on_host[_host(rank)].append(rank)
    for child in children:
        owner = parents.get(child)
        if not child.dumped.parent_pid:
            owner = _likely_parent(child, on_host[_host(child)])
            found.guessed.add(child)
        if owner is not None and owner in ranks:
            child.process.parent_pid = owner.process.pid
            found.children[owner].append(child)
        else:
            found.left_out += 1


def _likely_parent(worker: SavedProcess, waiting: list[SavedProcess]) -> SavedProcess | None:
    """Return the rank that waits for such a worker, and is closest to it in file and pid."""
    is_loader = has_mark(worker.stack, Mark.DATA_WORKER)
    fitting = [
        rank
        for rank in waiting
        if (_wait(rank) is Wait.DATALOADER) == is_loader
        and worker.placement.rank in (None, rank.placement.rank)
    ]

    def closeness(rank: SavedProcess) -> tuple[bool, bool, int]:
        pid = rank.process.pid
        return rank.dumped.file == worker.dumped.file, pid < worker.process.pid, pid

    return max(fitting, key=closeness, default=None)


def _host(saved: SavedProcess) -> object:
    return saved.placement.node, saved.placement.task


def _wait(saved: SavedProcess) -> Wait:
    return meaning_of(saved.stack).wait


def _is_worker(saved: SavedProcess) -> bool:
    return has_mark(saved.stack, Mark.DATA_WORKER) or has_mark(saved.stack, Mark.POOL_PROCESS)


def _is_from_multiprocessing(saved: SavedProcess) -> bool:
    """Return whether `multiprocessing` started the process."""
    return saved.stack is not None and len(saved.stack.own_frames) < len(saved.stack.frames)


def _is_peer_of(parent: SavedProcess, child: SavedProcess) -> bool:
    """Return whether a rank's child is a rank too, as when Lightning runs its script again."""
    if _wait(child) in WAITS_ON_PEERS or has_mark(child.stack, Mark.SPAWNED_RANK):
        return True
    return not _is_from_multiprocessing(child) and _entry(parent.stack) == _entry(child.stack)


def _entry(stack: Stack | None) -> str:
    return signature_of(stack.frames[-1:]) if stack else ""
