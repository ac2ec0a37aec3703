"""Whose code a file is: the user's, a library's, Python's or native."""

import os
import re
import sys
from collections.abc import Iterable
from functools import lru_cache

from hangwatch_coordinator.catalog.libraries import LIBRARIES
from hangwatch_coordinator.model.stacks import NATIVE_CODE, STANDARD_LIBRARY, Frame, Location

NATIVE_FILE = re.compile(r"\.so(?:\.\d+)*$|\.(?:c|cc|cpp|cxx|cu|h|hpp|tcc|rs|S|pyx|pxi)$")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD = re.compile(r".*/lib(?:64)?/python\d[\d.]*t?/(.*)")
_ENTRY_SCRIPT = re.compile(r".*/bin/[^/.]+$")
_CHECKED_OUT = re.compile(f".*/((?:{'|'.join(each.files for each in LIBRARIES if each.files)}).*)")
_KNOWN = {name for each in LIBRARIES for name in each.packages}
_UNMISTAKABLE = {name for each in LIBRARIES if not each.has_common_name for name in each.packages}


def make_frame(
    file: str,
    line: int,
    function: str,
    source: Iterable[tuple[int, str]] = (),
    hands_to: Iterable[str] = (),
    polls: bool = False,
    edited: bool = False,
    package_path: str = "",
    installed: bool = False,
    loop_exits: Iterable[tuple[int, str]] = (),
    is_one_sided: bool = False,
) -> Frame:
    """The arguments are those of a Frame in watch.proto."""
    location = locate(file, package_path, installed)
    return Frame(
        file,
        line,
        function,
        location,
        tuple(source),
        tuple(hands_to),
        polls,
        edited,
        tuple(loop_exits),
        is_one_sided,
    )


def library_path(frame: Frame) -> str:
    """What must be stored beside a frame's file to find its library again. Mostly nothing."""
    return "" if frame.location == locate(frame.file) else frame.location.short


@lru_cache(maxsize=1 << 14)
def locate(file: str, package_path: str = "", installed: bool = False) -> Location:
    if match := _INSTALLED.match(file) or _CHECKED_OUT.match(file):
        return _in_package(match[1])
    if match := _STANDARD.match(file):
        return Location(match[1], STANDARD_LIBRARY, True)
    # The user's own project is often an editable install too, so that takes a name that we know.
    if package_path and (installed or package_path.partition("/")[0] in _UNMISTAKABLE):
        return _in_package(package_path)
    if file.startswith("<") and not file.startswith(("<ipython", "<stdin")):
        return Location(file, STANDARD_LIBRARY, True)
    if _ENTRY_SCRIPT.match(file):
        return Location(os.path.basename(file), STANDARD_LIBRARY, True)
    if not file.startswith("/"):
        return _locate_shortened(file)
    name = os.path.basename(file)
    return Location(name, NATIVE_CODE, True) if NATIVE_FILE.search(name) else Location(name)


def _in_package(path: str) -> Location:
    package = path.partition("/")[0].removesuffix(".py")
    return Location(path, package or STANDARD_LIBRARY, not package or package in _KNOWN)


def _locate_shortened(file: str) -> Location:
    """As py-spy's text output spells a path."""
    top = file.partition("/")[0]
    if top in _KNOWN and top != file:
        return _in_package(file)
    if top.removesuffix(".py") in sys.stdlib_module_names:
        return Location(file, STANDARD_LIBRARY, True)
    return Location(file) if file.endswith(".py") else Location(file, NATIVE_CODE, True)
