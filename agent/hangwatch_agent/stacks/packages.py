"""Tells which package a file outside site-packages belongs to, and whether it was installed."""

import os
from functools import partial
from typing import NamedTuple

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.linux import job_files

_MAX_CACHED_FILES = 4000
_MAX_DEPTH = 32
_MAX_RECORDS = 512
_RECORDS = {".dist-info": "RECORD", ".egg-info": "installed-files.txt"}
"""An installer's list of files, by the ending of its folder. A checkout has neither."""


class PackageFile(NamedTuple):
    """Where a file lies in its package."""

    path: str = ""
    """From the top package, as in "transformers/trainer.py". Empty for a file in no package."""
    installed: bool = False


class PackageFinder:
    """Looks up the packages of one job's files, through the root of one of its processes."""

    def __init__(self, readers: ReaderPool) -> None:
        self._readers = readers
        self._files: dict[str, PackageFile] = {}
        self._installed: dict[str, bool] = {}

    def find(self, pid: int, file: str) -> PackageFile:
        """Return a file's package. If the look-up misses its deadline, a later call gets it."""
        if file not in self._files and not file.startswith("<"):
            if len(self._files) > _MAX_CACHED_FILES:
                self._files, self._installed = {}, {}
            self._readers.try_read(self, partial(self._look_up, pid, file))
        return self._files.get(file, PackageFile())

    def _look_up(self, pid: int, file: str) -> None:
        path = os.path.normpath(job_files.absolute(pid, file))
        top = path
        for _ in range(_MAX_DEPTH):
            folder = os.path.dirname(top)
            if folder == "/" or not job_files.exists_as_job(pid, f"{folder}/__init__.py"):
                break
            top = folder
        found = PackageFile()
        if top != path:
            known = self._installed.get(top)
            installed = _is_installed(pid, top) if known is None else known
            found = PackageFile(os.path.relpath(path, os.path.dirname(top)), installed)
        # Through a process that has just died, every file seems to be missing.
        if job_files.exists_as_job(pid, "/"):
            self._files[file], self._installed[top] = found, found.installed


def _is_installed(pid: int, package_folder: str) -> bool:
    folder, package = os.path.split(package_folder)
    try:
        names = job_files.list_as_job(pid, folder)
    except OSError:
        return False
    records = [f"{n}/{file}" for n in names for end, file in _RECORDS.items() if n.endswith(end)]
    # Most distributions are named after their package, but scikit-learn's is sklearn.
    records.sort(key=lambda record: not record.lower().startswith(package.lower()))
    return any(_lists(pid, f"{folder}/{record}", package) for record in records[:_MAX_RECORDS])


def _lists(pid: int, record: str, package: str) -> bool:
    try:
        listing, _ = job_files.read_as_job(pid, record)
    except OSError:
        return False
    wanted = os.fsencode(f"{package}/__init__.py")
    return any(line.removeprefix(b"../").startswith(wanted) for line in listing.splitlines())
