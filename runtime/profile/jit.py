"""Numba's compiler, for the few loops that NumPy cannot do in bulk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, nogil=True)(function))
