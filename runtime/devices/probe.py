"""Why a device cannot be used on this machine, and what to install. None says that it can."""

import importlib.util
import sys


def _install(extra: str) -> str:
    return f'it needs the {extra} extra: pip install "ikun-studio[{extra}]"'


def lacks_compiler() -> str | None:
    return None if importlib.util.find_spec("ziglang") else _install("cpu")


def lacks_simulator() -> str | None:
    return "on Windows the simulators need WSL" if sys.platform == "win32" else lacks_compiler()


def lacks_cuda() -> str | None:
    if sys.platform == "darwin":
        return "macOS has no CUDA"
    try:
        from cuda.bindings import driver
    except ImportError:
        return _install("cuda")
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # there is no libcuda
        return "it needs an NVIDIA GPU, with a driver for CUDA 13 (580 or later)"
    if status:
        return f"the NVIDIA driver reports {status.name}"
    return None if driver.cuDriverGetVersion()[1] >= 13000 else "it needs a driver for CUDA 13 (580 or later)"


def lacks_metal() -> str | None:
    try:
        import Metal
    except ImportError:
        return _install("metal") if sys.platform == "darwin" else "it needs a Mac"
    return None if Metal.MTLCopyAllDevices() else "this Mac has no Metal device"
