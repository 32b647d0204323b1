"""The Metal kernels count on SIMD groups of 32 threads, which the GPUs of Intel Macs do not promise."""

import functools
import platform

from ikun.model.errors import RunError


def is_apple_silicon() -> bool:
    """Under Rosetta, only the kernel's version tells."""
    return platform.system() == "Darwin" and (platform.machine() == "arm64" or "ARM64" in platform.version())


@functools.cache
def require_apple_silicon() -> None:
    if platform.system() == "Darwin" and not is_apple_silicon():
        raise RunError("the kernels need Apple silicon's SIMD groups of 32 threads, and this is an Intel Mac")
