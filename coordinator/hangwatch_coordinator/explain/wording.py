"""Puts numbers, ranks and times into the words that people read."""

import signal
from bisect import bisect_right
from collections.abc import Iterable, Sequence

_CURRENT_S = 5.0
"""A reading that is younger than this is shown as current, and an older one with its age."""


def ranges(numbers: Iterable[int], most: int = 6) -> str:
    """Return numbers as runs, such as `0-4,6-7`, cut short after `most` runs."""
    ordered, start = sorted(set(numbers)), 0
    runs: list[str] = []
    while start < len(ordered) and len(runs) < most:
        # Within a run, a number less its position is constant. After it, that is greater.
        end = bisect_right(
            range(len(ordered)), ordered[start] - start, start, key=lambda at: ordered[at] - at
        )
        first, last = ordered[start], ordered[end - 1]
        runs.append(str(first) if first == last else f"{first}-{last}")
        start = end
    return ",".join([*runs, "…"] if start < len(ordered) else runs)


def ranks_phrase(numbers: Sequence[int], most: int = 6) -> str:
    """Name ranks, as in `rank 5`, `ranks 0-4,6-7` or `4,095 ranks (0-16,18-4095)`."""
    text = ranges(numbers, most)
    if len(numbers) == 1:
        return f"rank {text}"
    if len(numbers) > 32 or text.endswith("…"):
        return f"{len(numbers):,} ranks ({text})"
    return f"ranks {text}"


def agree(count: int, singular: str, plural: str) -> str:
    """Return the form of a word that agrees with a count."""
    return singular if count == 1 else plural


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 rank` or `1,024 ranks`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Sequence[str], most: int = 3) -> str:
    """Join items as in `a, b and c`, or as in `a, b, c and 2 more` beyond `most` of them."""
    shown = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), "".join(shown[-1:])]))


def sentence(text: str) -> str:
    """Give a text a full stop, and a capital unless it starts with a name from code."""
    starts_with_a_name = "_" in text.partition(" ")[0]
    first = text[:1] if starts_with_a_name else text[:1].upper()
    return first + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(0.0, seconds):.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours" if seconds < 48 * 3600 else f"{seconds / 86400:.0f} days"


def is_old(age_s: float | None) -> bool:
    """Return whether a reading is too old to be shown as current."""
    return age_s is not None and age_s >= _CURRENT_S


def age_note(age_s: float | None, when: str = "ago") -> str:
    """Return ` (31 s ago)` to follow an old reading, and nothing for a current one."""
    return f" ({duration(age_s)} {when})" if age_s and is_old(age_s) else ""


def loss_phrase(lost_percent: float, lost_to: Sequence[int]) -> str:
    """Say how much time goes to waiting. It is called lost only if some ranks are to blame."""
    if lost_to:
        return f"{lost_percent:.0f}% of the time is lost waiting for {ranks_phrase(lost_to, 3)}"
    return f"{lost_percent:.0f}% of the time goes to communicating or waiting for each other"


def percent(share: float) -> str:
    return f"{share:.0%}"


def size(count: float) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(count) >= 1 << shift:
            value = count / (1 << shift)
            return f"{value:.{1 if abs(value) < 10 else 0}f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"


def clipped(text: str, most: int) -> str:
    """Cut a text to `most` characters, of which the last is then an ellipsis."""
    return text if len(text) <= most else text[: most - 1] + "…"


def short_place(file: str | None, line: int | None) -> str:
    """Return a place as `train.py:47`, or nothing if its file is unknown."""
    return f"{file.rpartition('/')[2]}:{line}" if file else ""


def job_title(name: str, world_size: int, nodes: int, attempt: int) -> str:
    about = [counted(world_size, "rank")]
    about += [counted(nodes, "node")] if nodes > 1 else []
    about += [f"restart {attempt}"] if attempt else []
    return f"{name} ({', '.join(about)})"


def signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} (exit code -{number})"
    except ValueError:
        return f"signal {number}"
