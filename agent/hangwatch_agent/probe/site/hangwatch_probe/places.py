"""Notes where the training thread stands at each reading, which shows where its time goes."""

from __future__ import annotations

import gc
from time import monotonic

from .support import innermost_frames, place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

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

    def sample(self, late_s: float) -> None:
        """`late_s` is how long this reading had to wait for the GIL."""
        now, full_collections = monotonic(), gc.get_stats()[-1]["collections"]
        was_collecting = late_s > _HELD_UP_S and full_collections > self._full_collections
        frame = self._training_frame(innermost_frames())
        if frame is not None and self._sampled_at:
            seconds = round(now - self._sampled_at, 4)
            self._samples.append([seconds, place(frame), _is_loading(frame), was_collecting])
        self._sampled_at, self._full_collections = now, full_collections

    def message(self) -> dict[str, Any]:
        samples, self._samples = self._samples, []
        return {"samples": samples, "is_main": self._thread == self._main_thread}

    def _training_frame(self, frames: dict[int, FrameType]) -> FrameType | None:
        self._unseen_readings += 1
        is_open = self._unseen_readings > _FOLLOWED_READINGS or self._thread not in frames
        for thread in (self._main_thread, *(frames if is_open else [self._thread])):
            if thread in frames and _is_in_torch(frames[thread]):
                self._thread, self._unseen_readings = thread, 0
                break
        return frames.get(self._thread)


def _is_in_torch(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return "/torch/" in file and any(folder in file for folder in _TRAINING_FILES)


def _is_loading(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.endswith(_LOADER_FILES):
        frame = frame.f_back
    return frame is not None
