"""The one kind of error that users see."""


class HangwatchError(Exception):
    """An expected failure: what went wrong, and what to do about it."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}" if remedy else problem)
