"""Tells whose code a file is: the user's, a library's, Python's or native."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

STANDARD_LIBRARY, NATIVE_CODE = "python", "native code"
NATIVE_FILE = re.compile(r"\.so(?:\.\d+)*$|\.(?:c|cc|cpp|cxx|cu|h|hpp|tcc|rs|S|pyx|pxi)$")

_UNMISTAKABLE_PACKAGES = {
    "torch", "torchvision", "torchmetrics", "transformers", "accelerate", "deepspeed",
    "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities",
    "horovod", "fairscale", "mpi4py", "multiprocess", "joblib", "numpy", "tqdm",
    "filelock", "fasteners", "portalocker", "ipdb", "debugpy", "pudb", "wandb", "tensorboard",
}  # fmt: skip
"""Libraries that are told by their name alone, wherever they lie.

vLLM and SGLang are not among them: a server runs no code of the user's, so its lines are shown.
Nor is Megatron, whose users edit it as their own code.
"""
_KNOWN_PACKAGES = _UNMISTAKABLE_PACKAGES | {"ray", "datasets", "triton", "hydra", "click"}
"""Users give their own packages these further names too."""
_CHECKOUT_PATHS = (
    r"vllm/distributed/",
    r"sglang/srt/(?:distributed|utils)",
    r"lightning/(?:pytorch|fabric)/|pytorch_lightning/(?:trainer|loops|core|strategies)/",
    r"(?<=/src/)transformers/|transformers/(?:modeling_utils\.py|models/\w+/modeling_)",
    r"(?<=/src/)accelerate/|accelerate/(?:accelerator|utils/operations)\.py",
    r"deepspeed/(?:runtime|comm|utils)/",
    r"torchmetrics/(?:metric\.py|collections\.py|utilities/)",
    r"torch/(?:distributed|autograd|nn|utils|cuda|multiprocessing|optim|_\w+)[/.]",
)
"""Patterns for paths that are a library's wherever they lie, as in a checkout."""

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_CHECKED_OUT = re.compile(f".*/((?:{'|'.join(_CHECKOUT_PATHS)}).*)")
_STANDARD = re.compile(r".*/lib(?:64)?/python\d[\d.]*t?/(.*)")
_ENTRY_SCRIPT = re.compile(r".*/bin/[^/.]+$")
_DEBUGGER = re.compile(
    r"/(?:bdb|pdb|pdbpp|remote_pdb|rpdb|pydevd)\.py$|/lib(?:64)?/python[\d.]+t?/code\.py$"
    r"|/(?:debugpy|ipdb|pudb|rpdb|web_pdb|_pydevd_bundle|IPython/terminal)/"
)


class Location(NamedTuple):
    """Whose code a file is, wherever it is installed."""

    short: str
    """The path within its library, or the user's file name."""
    package: str = ""
    """Empty for the user's own code."""
    is_known: bool = False
    """The package is one that we know. Any other may be the user's, installed."""


class LocatedFrame(Protocol):
    """A frame whose file has been located."""

    @property
    def function(self) -> str: ...

    @property
    def location(self) -> Location: ...


F = TypeVar("F", bound=LocatedFrame)


@lru_cache(maxsize=1 << 14)
def locate(file: str, package_path: str = "", installed: bool = False) -> Location:
    """Return whose code a file is. The last two arguments are those of stacks.proto's Frame."""
    if match := _INSTALLED.match(file) or _CHECKED_OUT.match(file):
        return _in_package(match[1])
    if match := _STANDARD.match(file):
        return Location(match[1], STANDARD_LIBRARY, True)
    # The user's own project is often an editable install too, so that takes a name that we know.
    if package_path and (installed or package_path.partition("/")[0] in _UNMISTAKABLE_PACKAGES):
        return _in_package(package_path)
    if file.startswith("<") and not file.startswith(("<ipython", "<stdin")):
        return Location(file, STANDARD_LIBRARY, True)
    if _ENTRY_SCRIPT.match(file):
        return Location(os.path.basename(file), STANDARD_LIBRARY, True)
    if not file.startswith("/"):
        return _locate_shortened(file)
    name = os.path.basename(file)
    return Location(name, NATIVE_CODE, True) if NATIVE_FILE.search(name) else Location(name)


def is_debugger(file: str) -> bool:
    """Tell whether a file is a debugger's or an interactive prompt's, so a person may be at it."""
    return _DEBUGGER.search(file) is not None


def is_torchs_loader(file: str) -> bool:
    """Tell whether a file is that of torch's DataLoader, or of torchdata's version of it."""
    return file.endswith(("torch/utils/data/dataloader.py", "/stateful_dataloader.py"))


def own_frames(frames: Iterable[F]) -> tuple[F, ...]:
    """Return a stack's frames without those that a forked process inherited from its parent."""
    found = []
    for frame in frames:
        if _is_start_of_process(frame):
            break
        found.append(frame)
    return tuple(found)


def library_frames(frames: Iterable[F]) -> tuple[F, ...]:
    """Return a stack's own frames that lie inside the innermost frame of the user's code."""
    found = []
    for frame in frames:
        if not frame.location.package or _is_start_of_process(frame):
            break
        found.append(frame)
    return tuple(found)


def signature_of(frames: Sequence[LocatedFrame]) -> str:
    """Return one `path:function` line for each frame, which is what patterns for frames match."""
    return "\n".join(f"{frame.location.short}:{frame.function}" for frame in frames)


def _is_start_of_process(frame: LocatedFrame) -> bool:
    return frame.function == "_bootstrap" and frame.location.short == "multiprocessing/process.py"


def _in_package(path: str) -> Location:
    package = path.partition("/")[0].removesuffix(".py")
    return Location(path, package or STANDARD_LIBRARY, not package or package in _KNOWN_PACKAGES)


def _locate_shortened(file: str) -> Location:
    """Locate a path as py-spy's text output spells it."""
    top = file.partition("/")[0]
    if top in _KNOWN_PACKAGES and top != file:
        return _in_package(file)
    if top.removesuffix(".py") in sys.stdlib_module_names:
        return Location(file, STANDARD_LIBRARY, True)
    return Location(file) if file.endswith(".py") else Location(file, NATIVE_CODE, True)
