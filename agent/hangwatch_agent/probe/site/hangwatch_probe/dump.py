"""Describes all of the job's Python threads at once, with what may be told of their locals."""

from __future__ import annotations

from time import monotonic

from .frames import shortened, stacks, thread_ids_and_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Frame
    from .local_values import LocalsReader

_MAX_THREADS = 256
_READING_S = 0.5
"""The time for one dump. Beside a thread that computes, each read may wait 5 ms for the GIL."""
_C10D_FOLDER = "/torch/distributed/"


class TooSlow(Exception):
    """The locals could not be read in time."""


class ThreadDumper:
    """Makes dumps. It remembers each thread's objects for as long as its stack stays the same."""

    def __init__(self, reader: LocalsReader) -> None:
        self._reader = reader
        self._deadline = 0.0
        self._addresses: dict[tuple[Any, ...], list[dict[str, int]]] = {}

    def dump(self, main_thread: int, sampled_thread: int) -> dict[str, Any] | None:
        """Return each distinct frame once, and the threads, or None if that takes too long.

        The main and the sampled thread have all their locals described, and so have torch's calls
        to peers. Other frames give only the objects that another thread has too.
        """
        self._deadline, found = monotonic() + _READING_S, stacks()
        if not found:
            return None
        others = [thread for thread in found if thread != main_thread][::-1]  # The oldest first.
        threads = {t: shortened(found.get(t, [])) for t in [main_thread, *others][:_MAX_THREADS]}
        try:
            return self._describe(threads, (main_thread, sampled_thread))
        except TooSlow:
            return None

    def _describe(self, threads: dict[int, list[Frame]], whole: tuple[int, ...]) -> dict[str, Any]:
        addresses = self._read_addresses(threads, whole)
        shared, identities = _shared(addresses), thread_ids_and_names(whole[0])
        descriptions: dict[int, tuple[str, int]] = {id(None): ("none", 0)}
        numbers: dict[tuple[Any, ...], int] = {}
        described = []
        for thread, frames in threads.items():
            stack = []
            for frame, held in zip(frames, addresses[thread]):
                if thread in whole or _C10D_FOLDER in frame.place[0]:
                    for address in set(held.values()).difference(descriptions):
                        self._check_time()
                        descriptions[address] = self._reader.describe(address)
                    values = [(name, *descriptions[at]) for name, at in held.items()]
                else:
                    values = [(name, "object", at) for name, at in held.items() if at in shared]
                stack.append(numbers.setdefault((frame.place, *values), len(numbers)))
            described.append([thread, *identities.get(thread, (0, "")), stack])
        return {"frames": list(numbers), "threads": described}

    def _read_addresses(
        self, threads: dict[int, list[Frame]], whole: tuple[int, ...]
    ) -> dict[int, list[dict[str, int]]]:
        """Return the addresses of all frames' locals. If time runs out, the next dump goes on."""
        found, keys = {}, set()
        for thread, frames in threads.items():
            key = (thread, *[(frame.address, frame.f_lasti) for frame in frames])
            is_read_whole = thread in whole or any(_C10D_FOLDER in f.place[0] for f in frames)
            if is_read_whole or key not in self._addresses:
                self._addresses[key] = [self._addresses_in(frame) for frame in frames]
            found[thread] = self._addresses[key]
            keys.add(key)
        self._addresses = {key: self._addresses[key] for key in keys}
        return found

    def _addresses_in(self, frame: Frame) -> dict[str, int]:
        self._check_time()
        return self._reader.addresses_in(frame)

    def _check_time(self) -> None:
        if monotonic() > self._deadline:
            if len(self._addresses) > 2 * _MAX_THREADS:
                self._addresses = {}
            raise TooSlow


def _shared(addresses: dict[int, list[dict[str, int]]]) -> set[int]:
    """Return the addresses that more than one thread has in a local."""
    seen: set[int] = set()
    shared: set[int] = set()
    for frames in addresses.values():
        own = {address for held in frames for address in held.values()}
        shared |= own & seen
        seen |= own
    return shared - {id(None), id(True), id(False)}
