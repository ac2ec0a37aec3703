"""Frames and stacks, and whose code they are."""

import os
import re
import sys
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD = re.compile(r".*/lib(?:64)?/python\d[\d.]*t?/(.*)")
_ENTRY_SCRIPT = re.compile(r".*/bin/[^/.]+$")
_FRAMEWORKS = {
    "torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities",
    "torchmetrics", "accelerate", "transformers", "datasets", "deepspeed", "fairscale", "filelock",
    "torchvision", "numpy", "tqdm", "wandb", "triton", "ray", "hydra", "click", "mpi4py",
}  # fmt: skip
_CHECKED_OUT = re.compile(
    r".*/((?:torch/(?:distributed|autograd|nn|utils|cuda|multiprocessing|optim|_\w+)[/.]"
    r"|lightning/(?:pytorch|fabric)/|deepspeed/(?:runtime|comm|utils)/).*)"
)


class Origin(NamedTuple):
    short: str
    """The path within its library, or the user's file name."""
    package: str
    """Empty for the user's own code, "python" for the standard library."""


@lru_cache(maxsize=1 << 14)
def origin_of(file: str) -> Origin:
    if match := _INSTALLED.match(file) or _CHECKED_OUT.match(file):
        return Origin(match[1], match[1].partition("/")[0].removesuffix(".py") or "python")
    if match := _STANDARD.match(file):
        return Origin(match[1], "python")
    if file.startswith("<") and not file.startswith(("<ipython", "<stdin")):
        return Origin(file, "python")
    if _ENTRY_SCRIPT.match(file):
        return Origin(os.path.basename(file), "python")
    if not file.startswith("/"):  # As py-spy's text output shortens it.
        top = file.partition("/")[0]
        if top in _FRAMEWORKS and top != file:
            return Origin(file, top)
        if top.removesuffix(".py") in sys.stdlib_module_names:
            return Origin(file, "python")
        if not file.endswith(".py"):
            return Origin(file, "native code")
        return Origin(file, "")
    return Origin(os.path.basename(file), "" if ".so" not in file else "native code")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: tuple[tuple[int, str], ...] = ()
    """The headers of the enclosing blocks, then the line itself."""
    hands_to: tuple[str, ...] = ()
    polls: bool = False
    edited: bool = False

    @property
    def origin(self) -> Origin:
        return origin_of(self.file)

    @property
    def place(self) -> str:
        return f"{self.origin.short}:{self.line}"

    @property
    def text(self) -> str:
        return self.source[-1][1].strip() if self.source else ""

    @property
    def headers(self) -> list[str]:
        return [text.strip() for _, text in self.source[:-1]]


class Stack:
    """Compared by identity. Thousands of ranks share one, so what follows from it is cached."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self.frames = tuple(frames)
        """Innermost first."""

    @cached_property
    def place(self) -> str:
        """Equal for the same position in the code, wherever that is installed."""
        return sys.intern("\n".join(f"{frame.place} {frame.function}" for frame in self.frames))

    @cached_property
    def own_frames(self) -> tuple[Frame, ...]:
        """Without those that a forked process inherited from its parent."""
        for depth, frame in enumerate(self.frames):
            if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py"):
                return self.frames[:depth]
        return self.frames

    @cached_property
    def user_frame(self) -> Frame | None:
        """The innermost frame of the user's code, even if that is installed as a package."""
        frames = self.own_frames
        if own := next((frame for frame in frames if not frame.origin.package), None):
            return own
        known = _FRAMEWORKS | {"python", "native code"}
        installed = [frame for frame in frames if frame.origin.package not in known]
        outermost = installed[-1].origin.package if installed else None
        return next((frame for frame in installed if frame.origin.package == outermost), None)

    @cached_property
    def library_frames(self) -> tuple[Frame, ...]:
        """Those inside the innermost frame of the user's code."""
        frames = self.own_frames
        depth = next((at for at, f in enumerate(frames) if not f.origin.package), len(frames))
        return frames[:depth]

    @cached_property
    def is_called_from_native_code(self) -> bool:
        """As opposed to being on a thread that `threading` started."""
        return bool(self.frames) and self.frames[-1].origin.package != "python"

    @cached_property
    def signature(self) -> str:
        """One `path:function` line for each frame, for the patterns in our tables."""
        return signature_of(self.own_frames)


def signature_of(frames: Iterable[Frame]) -> str:
    return "\n".join(f"{frame.origin.short}:{frame.function}" for frame in frames)


def parting_depth(stack: Stack, others: Iterable[Stack]) -> int:
    """How many outer frames it shares with the closest of the others."""
    own = stack.place.split("\n")[::-1]
    shared = 0
    for other in others:
        theirs = other.place.split("\n")[::-1]
        pairs = enumerate(zip(own, theirs, strict=False))
        shared = max(shared, next((n for n, (a, b) in pairs if a != b), min(len(own), len(theirs))))
    return shared
