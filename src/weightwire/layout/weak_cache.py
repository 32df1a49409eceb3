"""A cache for functions of two manifests or the like. Any fixed size is too small for some job."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

_A = TypeVar("_A")
_B = TypeVar("_B")
_T = TypeVar("_T")


def remembered(find: Callable[[_A, _B], _T]) -> Callable[[_A, _B], _T]:
    """Keeps each result for as long as both arguments live. It must not refer to either."""
    known: WeakKeyDictionary[_A, WeakKeyDictionary[_B, _T]] = WeakKeyDictionary()

    @wraps(find)
    def recall(first: _A, second: _B) -> _T:
        if (results := known.get(first)) is None:
            results = known[first] = WeakKeyDictionary()
        if (result := results.get(second)) is None:
            result = results[second] = find(first, second)
        return result

    return recall
