"""Notes the errors that cost the probe some evidence, so that the agent can say what is missing."""

from __future__ import annotations

from .frames import Returned

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .files import ExitFile

_LASTING = 3
"""An error lasts if it comes this often in a row. A single one may be a race with the job."""
_in_a_row: dict[str, int] = {}
_noted: dict[str, bool] = {}
"""The text of each error, and whether it has lasted."""


def noting(evidence: str, read: Callable[..., Any], *arguments: Any) -> Any:
    """Return what `read` gives. If it fails, note that `evidence` is missing and return None."""
    try:
        result = read(*arguments)
    except Returned:
        return None
    except Exception as error:
        note(evidence, error)
        return None
    _in_a_row.pop(evidence, None)
    return result


def note(evidence: str, error: BaseException, *, is_final: bool = False) -> None:
    """Note that `evidence` is missing. The error's text is left out, as it may hold secrets."""
    count = _in_a_row[evidence] = _in_a_row.get(evidence, 0) + 1
    text = f"{evidence} ({type(error).__name__})"
    _noted[text] = _noted.get(text, False) or is_final or count >= _LASTING


def message() -> dict[str, Any]:
    return {"failures": _noted.copy()} if _noted else {}


def write_to(exit_file: ExitFile) -> None:
    """Leave the errors in the exit file, for when the probe has no thread to tell them."""
    if _noted:
        exit_file.append(message())


def forget() -> None:
    _in_a_row.clear()
    _noted.clear()
