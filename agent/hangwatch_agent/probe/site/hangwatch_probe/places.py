"""Notes where the training thread stands at each reading, which shows where its time goes."""

from __future__ import annotations

import gc
from time import monotonic

from .frames import innermost_files, place, stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Frame

_TRAINING_FILES = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/", "/torch/optim/")
_LOADER_FILES = ("/torch/utils/data/dataloader.py", "/stateful_dataloader.py")
_FOLLOWED_READINGS = 300
"""A thread is taken to train for this many readings after it was last seen inside torch."""
_HELD_UP_S = 0.008
"""A thread that runs Python gives up the GIL within 5 ms. The garbage collector does not."""


class PlaceSampler:
    """Takes the samples, and keeps them until they are told."""

    def __init__(self, main_thread: int) -> None:
        self._main_thread = self._thread = main_thread
        self._unseen_readings = _FOLLOWED_READINGS
        self._samples: list[list[Any]] = []
        self._sampled_at, self._full_collections = 0.0, 0

    @property
    def thread(self) -> int:
        """The thread that trains, as far as the samples have shown."""
        return self._thread

    def sample(self, late_s: float) -> None:
        """`late_s` is how long this reading had to wait for the GIL."""
        now, full_collections = monotonic(), gc.get_stats()[-1]["collections"]
        was_collecting = late_s > _HELD_UP_S and full_collections > self._full_collections
        frames = self._training_stack(innermost_files())
        if frames and self._sampled_at:
            seconds = round(now - self._sampled_at, 4)
            self._samples.append([seconds, place(frames[0]), _is_loading(frames), was_collecting])
        self._sampled_at, self._full_collections = now, full_collections

    def message(self) -> dict[str, Any]:
        samples, self._samples = self._samples, []
        return {"samples": samples, "is_main": self._thread == self._main_thread}

    def _training_stack(self, files: dict[int, str]) -> list[Frame]:
        """Return the stack of the thread that trains, given the file in which each one stands."""
        self._unseen_readings += 1
        is_open = self._unseen_readings > _FOLLOWED_READINGS or self._thread not in files
        for thread in (self._main_thread, *(files if is_open else [self._thread])):
            frames = stack(thread) if _is_in_torch(files.get(thread, "")) else []
            # Where torch itself called the outermost function, the thread is one of autograd's.
            if frames and not _is_in_torch(frames[-1].f_code.co_filename):
                self._thread, self._unseen_readings = thread, 0
                return frames
        return stack(self._thread)


def _is_in_torch(file: str) -> bool:
    return "/torch/" in file and any(folder in file for folder in _TRAINING_FILES)


def _is_loading(frames: list[Frame]) -> bool:
    return any(frame.f_code.co_filename.endswith(_LOADER_FILES) for frame in frames)
