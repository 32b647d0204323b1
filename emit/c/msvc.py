"""Standard C++ in place of the built-ins of GCC and Clang, which need no headers but which MSVC lacks."""

from collections.abc import Iterable

CONDITION = "defined(_MSC_VER) && !defined(__clang__)"

_ATOMIC = "template <typename T> std::atomic<T>& as_atomic(const T* at) { return *(std::atomic<T>*)at; }"
_TESTS = ("isnan", "isinf", "isfinite", "signbit")
_UNNEEDED = ("__builtin_bit_cast", "__builtin_ia32_")  # MSVC has the first itself, and only Clang meets the others
_SPECIAL = {  # the header, the macro's parameters and its text
    "__builtin_inff": ("math.h", "()", "HUGE_VALF"),
    "__builtin_memcpy": ("cstring", "", "std::memcpy"),
    "__builtin_nontemporal_store": ("cstring", "(x, at)", "(*(at) = (x))"),
    "__builtin_prefetch": ("cstring", "(at)", "void(at)"),
    "__builtin_popcount": ("bitset", "(x)", "int(std::bitset<32>(x).count())"),
    "__builtin_popcountll": ("bitset", "(x)", "int(std::bitset<64>(x).count())"),
    **{f"__builtin_{name}": ("cmath", "", f"std::{name}") for name in _TESTS},
    "__atomic_thread_fence": ("atomic", "(order)", "std::atomic_thread_fence(std::memory_order_seq_cst)"),
    "__atomic_compare_exchange_n": (
        "atomic",
        "(at, seen, x, ...)",
        "as_atomic(at).compare_exchange_weak(*(seen), x, std::memory_order_relaxed)",
    ),
    "__atomic_load_n": ("atomic", "(at, order)", "as_atomic(at).load(std::memory_order_relaxed)"),
}


def stand_ins(words: Iterable[str]) -> str:
    """Defines, for MSVC alone, the built-ins that are among `words`."""
    names = [word for word in words if word.startswith(("__builtin_", "__atomic_")) and not word.startswith(_UNNEEDED)]
    macros = {name: _SPECIAL.get(name) or _regular(name) for name in names}
    headers = sorted({header for header, _, _ in macros.values()})
    lines = [f"#include <{header}>" for header in headers] + [_ATOMIC] * ("atomic" in headers)
    lines += [f"#define {name}{parameters} {text}" for name, (_, parameters, text) in macros.items()]
    return "\n".join([f"#if {CONDITION}  // it lacks GCC's built-ins", *lines, "#endif"]) if lines else ""


def _regular(name: str) -> tuple[str, str, str]:
    if name.startswith("__builtin_"):
        return "math.h", "", f"::{name.removeprefix('__builtin_')}"
    method = name.removeprefix("__atomic_").removesuffix("_n")
    return "atomic", "(at, x, order)", f"as_atomic(at).{method}(x, std::memory_order_relaxed)"
