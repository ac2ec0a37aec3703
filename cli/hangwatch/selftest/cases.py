"""The cases of `train.py`, each with its right answer."""

from pathlib import Path

from hangwatch.recordings.expectation import Expectation

SCRIPT = Path(__file__).with_name("train.py")

_FAULTY_RANK = 1


def cases(ranks: int) -> dict[str, Expectation]:
    return {
        "healthy": Expectation(ranks),
        "skipped_collective": Expectation(
            ranks,
            "deadlock",
            ("divergent_call", "mismatched_call"),
            _FAULTY_RANK,
            _marked("skipped_collective"),
            within_s=15,
        ),
        "stuck_loader": Expectation(
            ranks,
            "stall",
            ("dataloader",),
            _FAULTY_RANK,
            _marked("stuck_loader"),
            within_s=25,
            stall_after_s=10,
        ),
        "killed_rank": Expectation(ranks, "death", ("signal",), _FAULTY_RANK, within_s=10),
    }


def _marked(case: str) -> tuple[str, ...]:
    """Return the lines of the script that a comment marks as the fault of this case."""
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return tuple(f"{SCRIPT.name}:{number}" for number, text in lines if text.endswith(f"# {case}"))
