"""Describes all of the job's Python threads at once, with what may be told of their locals."""

from __future__ import annotations

from time import monotonic

from .frames import OUR_FOLDER, address_of, outlines, shortened, thread_ids_and_names
from .support import torch_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Place
    from .local_values import LocalsReader

_MAX_THREADS = 256
_READING_S = 0.5
"""The time for one dump. Beside a thread that computes, each read may wait 5 ms for the GIL."""
_CONSTANTS = {id(None), id(True), id(False)}


def dump(reader: LocalsReader, main_thread: int, sampled_thread: int) -> dict[str, Any] | None:
    """Return each distinct frame once, and the threads, or None if that takes too long.

    The main and the sampled thread have all their locals described, and so have torch's calls to
    peers. Other frames give only the objects that another thread has too.
    """
    deadline, found = monotonic() + _READING_S, outlines()
    if not found:
        return None
    others = [thread for thread in found if thread != main_thread][::-1]  # The oldest first.
    threads: dict[int, list[tuple[Place, dict[str, int]]]] = {}
    for thread in [main_thread, *others][:_MAX_THREADS]:
        calls = [call for call in zip(*found.get(thread, ())) if OUR_FOLDER not in call[0][0]]
        threads[thread] = [
            (at, reader.addresses_in(address_of(text), at[2])) for at, text in shortened(calls)
        ]
        if monotonic() > deadline:
            return None
    shared, identities = _shared(threads), thread_ids_and_names(main_thread)
    c10d_folder = f"{torch_folder()}distributed/"
    kinds: dict[int, tuple[str, int]] = {}
    numbers: dict[tuple[Any, ...], int] = {}
    described = []
    for thread, frames in threads.items():
        stack = []
        for place, held in frames:
            if thread in (main_thread, sampled_thread) or place[0].startswith(c10d_folder):
                if monotonic() > deadline:
                    return None
                kinds.update({at: reader.describe(at) for at in set(held.values()) - kinds.keys()})
                values = [(name, *kinds[at]) for name, at in held.items()]
            else:
                values = [(name, "object", at) for name, at in held.items() if at in shared]
            stack.append(numbers.setdefault((place, *values), len(numbers)))
        described.append([thread, *identities.get(thread, (0, "")), stack])
    return {"frames": list(numbers), "threads": described}


def _shared(threads: dict[int, list[tuple[Place, dict[str, int]]]]) -> set[int]:
    """Return the addresses that more than one thread has in a local."""
    seen: set[int] = set()
    shared: set[int] = set()
    for frames in threads.values():
        own = {address for _, held in frames for address in held.values()}
        shared |= own & seen
        seen |= own
    return shared - _CONSTANTS
