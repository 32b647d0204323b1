"""Recursion that costs no stack, for walks as deep as a user's graph."""

from collections.abc import Generator
from typing import Any, TypeVar, cast

T = TypeVar("T")

Deep = Generator[Any, Any, T]
"""A function that writes `result = yield call(...)` where it would have called itself."""


def run(call: Deep[T]) -> T:
    """The result of `call`. An exception passes through the suspended callers, as it would on the stack."""
    callers = [call]
    result: Any = None
    error: Exception | None = None
    while callers:
        try:
            inner = callers[-1].send(result) if error is None else callers[-1].throw(error)
        except StopIteration as returned:
            callers.pop()
            result, error = returned.value, None
        except Exception as raised:
            callers.pop()
            error = raised
        else:
            callers.append(inner)
            result = error = None
    if error is not None:
        raise error
    return cast(T, result)
