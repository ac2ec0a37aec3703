"""Switches Flight Recorder on for the releases of torch that do not record by default.

The size is set in the C library's environment, where torch reads it, and not in `os.environ`. So
a script finds the variables unset, and a size that it sets under either name wins.
"""

from __future__ import annotations

import os
import sys

from .support import named_like, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FIRST_READABLE = (2, 4)
"""The dumps of older releases are never read, so recording would only cost the job."""
RECORDS_BY_DEFAULT = (2, 11)
_WARNS_OF_OLD_NAME = (2, 9)
_NEW_NAME, _OLD_NAME = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_SIZE = "2000"
_OUR_MARK = "000"
"""torch reads past leading zeros. By these, the probe in a child knows a size as not the job's."""
_set_names: set[str] = set()


def switch_recorder_on() -> None:
    for name in (_NEW_NAME, _OLD_NAME):
        if os.environ.get(name, "").startswith(_OUR_MARK):
            del os.environ[name]  # The parent's torch may be another release.
    release = next(filter(None, (quietly(_torch_release, folder) for folder in sys.path)), None)
    if (
        release is None
        or not FIRST_READABLE <= release < RECORDS_BY_DEFAULT
        or _OLD_NAME in os.environ
    ):
        return
    if release < _WARNS_OF_OLD_NAME:  # It may know no other name.
        _set(_OLD_NAME, os.environ.get(_NEW_NAME) or _SIZE)
    elif _NEW_NAME not in os.environ:
        _set(_NEW_NAME, _SIZE)
        _give_way_to_old_name()


def is_set_by_probe() -> bool:
    return bool(_set_names)


def release_of(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def _set(name: str, size: str) -> None:
    os.putenv(name, _OUR_MARK + size)
    _set_names.add(name)


def _give_way_to_old_name() -> None:
    """Withdraw our variable when the script sets its older name, since torch prefers ours."""
    putenv = os.putenv

    def putenv_for_job(name: Any, value: Any) -> None:
        putenv(name, value)
        if os.fsdecode(name) == _OLD_NAME and _NEW_NAME not in os.environ:
            os.unsetenv(_NEW_NAME)

    os.putenv = named_like(putenv, putenv_for_job)
    os.putenv.__module__ = "os"  # For pickle, since `posix` keeps the original.


def _torch_release(folder: str) -> tuple[int, int]:
    with open(f"{folder}/torch/version.py", "rb") as file:
        return release_of(file.read().partition(b"__version__ = ")[2][1:].decode())
