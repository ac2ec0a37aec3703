"""The state folder and its private files.

Several processes on several hosts may use one folder at once, over NFS too, so files appear
through link() or rename() and nothing takes a lock.
"""

import contextlib
import os
import secrets
from pathlib import Path


def default_state_dir() -> Path:
    try:
        home = Path.home()
    except RuntimeError:  # A container's arbitrary user. Its job must start all the same.
        home = Path("/nonexistent")
    return Path(os.environ.get("XDG_STATE_HOME") or home / ".local/state") / "hangwatch"


def make_private_dir(path: Path) -> Path:
    if not path.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.mkdir(exist_ok=True, mode=0o700)
    return path


def write_private(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Make `path` appear whole, with mode 0600, or not at all."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if replace:
            os.replace(draft, path)
        else:
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
