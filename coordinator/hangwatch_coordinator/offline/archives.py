"""Unpacks compressed files and archives as they are read. No member is written under its name."""

import bz2
import contextlib
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any

from hangwatch_coordinator.offline.errors import DumpError, NoDump
from hangwatch_coordinator.offline.files import MOST_FILES

_HEAD_BYTES = 1 << 16
_MOST_LAYERS = 4
_COMPRESSIONS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
}
_DAMAGED = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


class Content(io.RawIOBase):
    """The bytes of one file, read once from start to end. `head` shows the first of them."""

    def __init__(self, name: str, file: IO[bytes], packing: str = "") -> None:
        self.name, self._file, self._packing = name, file, packing
        with _naming_damage(packing):
            self.head = self._unread = file.read(_HEAD_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        if len(data) < len(buffer):
            with _naming_damage(self._packing):
                data += self._file.read(len(buffer) - len(data))
        buffer[: len(data)] = data
        return len(data)

    def whole(self, most_bytes: int) -> bytes:
        """Return all of the bytes, or raise DumpError if they are too many."""
        data = bytearray()
        while piece := self.read(1 << 20):
            data += piece
            if len(data) > most_bytes:
                raise DumpError(f"it is over the limit of {most_bytes >> 20} MiB")
        return bytes(data)

    @contextlib.contextmanager
    def with_random_access(self) -> Iterator[IO[bytes]]:
        """Yield the content as a file that can seek, which may take a temporary copy."""
        if not self._packing and self._file.seekable():
            yield self._file
        else:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(self, copy)
                yield copy


def decompressed(content: Content) -> Content:
    """Return the content without its compression, if it has one."""
    for mark, (packing, open_) in _COMPRESSIONS.items():
        if content.head.startswith(mark):
            return Content(content.name, open_(content), packing)
    if content.head.startswith(b"\x28\xb5\x2f\xfd"):
        raise NoDump("it is compressed with zstd: pipe it through `zstd -dc`")
    return content


def members(content: Content, depth: int) -> Iterator[Content] | None:
    """Return the files in an archive, or None if the content is none.

    Each can be read until the next is asked for.
    """
    is_zip, is_tar = content.head.startswith(b"PK\3\4"), content.head[257:262] == b"ustar"
    if not is_zip and not is_tar:
        return None
    if depth >= _MOST_LAYERS:
        raise NoDump(f"it is past the limit of {_MOST_LAYERS} archives within one another")
    return _zip_members(content) if is_zip else _tar_members(content)


def _tar_members(content: Content) -> Iterator[Content]:
    with _naming_damage("tar"), tarfile.open(fileobj=content, mode="r|") as archive:
        for count, member in enumerate(archive, 1):
            _check_count(count)
            file = archive.extractfile(member) if member.isfile() else None
            if file and not _is_hidden(member.name):
                yield Content(f"{content.name}/{PurePath(member.name)}", file, "tar")


def _zip_members(content: Content) -> Iterator[Content]:
    with (
        content.with_random_access() as file,
        _naming_damage("zip"),
        zipfile.ZipFile(file) as archive,
    ):
        _check_count(len(archive.infolist()))
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            raise NoDump("it was written by `torch.save`")
        for member in archive.infolist():
            if not member.is_dir() and not _is_hidden(member.filename):
                try:
                    opened = archive.open(member)
                except RuntimeError:
                    raise NoDump("its zip data is encrypted, or of an unknown method") from None
                yield Content(f"{content.name}/{member.filename}", opened, "zip")


def _is_hidden(name: str) -> bool:
    """Return whether it is a dot file, such as the `._NAME` that macOS adds for each file."""
    return PurePath(name).name.startswith(".")


def _check_count(count: int) -> None:
    if count > MOST_FILES:
        raise DumpError(f"it holds more than {MOST_FILES:,} files")


@contextlib.contextmanager
def _naming_damage(packing: str) -> Iterator[None]:
    """Turn the errors of a decompressor into a DumpError that names the packing."""
    try:
        yield
    except _DAMAGED:
        if not packing:
            raise
        raise DumpError(f"its {packing} data is cut off or damaged") from None
