"""`pgrep python` finds more than ranks. This tells them from launchers, workers and helpers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hangwatch_coordinator.diagnosis import frames
from hangwatch_coordinator.saved.members import Member
from hangwatch_coordinator.stacks import Stack, signature_of

_LAUNCHER = re.compile(
    r"^torch/distributed/(?:run|launch)\.py:|^torch/distributed/elastic/agent/"
    r"|^deepspeed/launcher/|^accelerate/commands/launch\.py:"
    r"|^torch/multiprocessing/spawn\.py:join$",
    re.M,
)
_HELPER = re.compile(
    r"^multiprocessing/(?:resource_tracker\.py:main|forkserver\.py:main)$"
    r"|^multiprocessing/managers\.py:_run_server$|^torch/_inductor/compile_worker/__main__\.py:"
    r"|^wandb/(?:__main__\.py|sdk/service/)|^tensorboard/|^hangwatch\w*/",
    re.M,
)
_POOL_WORKER = re.compile(
    r"^multiprocess(?:ing)?/pool\.py:worker$|^concurrent/futures/process\.py:_process_worker$", re.M
)
_SPAWNED_RANK = re.compile(r"^torch/multiprocessing/spawn\.py:_wrap$", re.M)
_ON_PEERS = ("collective", "backward", "setup")


@dataclass
class Family:
    ranks: list[Member] = field(default_factory=list)
    children: dict[Member, list[Member]] = field(default_factory=lambda: defaultdict(list))
    guessed: set[Member] = field(default_factory=set)
    """Children whose dump does not say whose they are."""
    left_out: int = 0


def sort_out(members: Sequence[Member]) -> Family:
    # `--subprocesses` prints a parent and its children together.
    by_pid = {(m.dumped.file, m.dumped.labels, m.process.pid): m for m in members}
    parents = {
        m: by_pid.get((m.dumped.file, m.dumped.labels, m.dumped.parent_pid))
        for m in members
        if m.dumped.parent_pid
    }
    has_started_ranks = any(_is_started(m) and _wait(m) in _ON_PEERS for m in members)
    starters = {parent for child, parent in parents.items() if _wait(child) in _ON_PEERS}
    family, children = Family(), []

    def is_launcher(member: Member) -> bool:
        if _matches(_LAUNCHER, member):
            return True
        started_ranks = member in starters or (has_started_ranks and not _is_started(member))
        return started_ranks and _wait(member) == "child"

    for member in members:
        parent = parents.get(member)
        if _is_worker(member):
            children.append(member)
        elif is_launcher(member) or _matches(_HELPER, member):
            family.left_out += 1
        elif parent and not is_launcher(parent) and not _is_peer_of(parent, member):
            children.append(member)
        else:
            family.ranks.append(member)
    _adopt(family, children, parents)
    return family


def _adopt(family: Family, children: list[Member], parents: dict[Member, Member | None]) -> None:
    ranks = set(family.ranks)
    on_host: dict[object, list[Member]] = defaultdict(list)
    for rank in family.ranks:
        if _wait(rank) in ("dataloader", "child", "future"):
            on_host[_host(rank)].append(rank)
    for child in children:
        owner = parents.get(child)
        if not child.dumped.parent_pid:
            owner = _likely_parent(child, on_host[_host(child)])
            family.guessed.add(child)
        if owner is not None and owner in ranks:
            child.process.parent_pid = owner.process.pid
            family.children[owner].append(child)
        else:
            family.left_out += 1


def _likely_parent(worker: Member, waiting: list[Member]) -> Member | None:
    """Only the workers of a rank that waits for them matter. A parent is older than its child."""
    is_loader = worker.stack is not None and frames.read(worker.stack).is_data_worker
    fitting = [
        rank
        for rank in waiting
        if (_wait(rank) == "dataloader") == is_loader
        and worker.where.rank in (None, rank.where.rank)
    ]

    def closeness(rank: Member) -> tuple[bool, bool, int]:
        pid = rank.process.pid
        return rank.dumped.file == worker.dumped.file, pid < worker.process.pid, pid

    return max(fitting, key=closeness, default=None)


def _host(member: Member) -> object:
    return member.where.node, member.where.task


def _wait(member: Member) -> str:
    return frames.read(member.stack).wait if member.stack else "none"


def _matches(pattern: re.Pattern[str], member: Member) -> bool:
    return member.stack is not None and bool(pattern.search(member.stack.signature))


def _is_worker(member: Member) -> bool:
    stack = member.stack
    return stack is not None and (
        frames.read(stack).is_data_worker or _matches(_POOL_WORKER, member)
    )


def _is_started(member: Member) -> bool:
    """By `multiprocessing`."""
    return member.stack is not None and len(member.stack.own_frames) < len(member.stack.frames)


def _is_peer_of(parent: Member, child: Member) -> bool:
    """Lightning's rank 0 starts the other ranks, by running its own script again."""
    if _wait(child) in _ON_PEERS or _matches(_SPAWNED_RANK, child):
        return True
    return not _is_started(child) and _entry(parent.stack) == _entry(child.stack)


def _entry(stack: Stack | None) -> str:
    return signature_of(stack.frames[-1:]) if stack else ""
