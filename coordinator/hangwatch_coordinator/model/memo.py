"""A small cache for answers that are looked up for every rank."""

from collections.abc import Callable
from typing import TypeVar

_Key = TypeVar("_Key")
_Answer = TypeVar("_Answer")
_MOST_ANSWERS = 256


class Memo(dict[_Key, _Answer]):
    """Holds a function's answers by argument, and forgets them all when it is full.

    A look-up costs a third of a call through `lru_cache`, which has to keep an order.
    """

    def __init__(self, function: Callable[[_Key], _Answer]) -> None:
        self._function = function

    def __missing__(self, key: _Key) -> _Answer:
        if len(self) >= _MOST_ANSWERS:
            self.clear()
        answer = self[key] = self._function(key)
        return answer
