"""What this machine has. Each `lacks_` function says why a device cannot be used and what would mend it, or None."""

import contextlib
import importlib.util
import os
import platform
import sys
from pathlib import Path
from typing import Any

from ikun.model.errors import RunError

SIMD_WIDTH = 32  # which every GPU schedule assumes
_OLDEST_CAPABILITY = 60
_NO_DRIVER = "it needs an NVIDIA GPU, with a driver for CUDA 12 or 13 (525 or later)"
_STUB_LIBRARY, _NO_DEVICE = 34, 100


def _install(extra: str) -> str:
    return f'it needs the {extra} extra: pip install "ikun-studio[{extra}]"'


def lacks_compiler() -> str | None:
    return None if importlib.util.find_spec("ziglang") else _install("cpu")


def lacks_simulator() -> str | None:
    return "on Windows the simulators need WSL" if sys.platform == "win32" else lacks_compiler()


def version_of(package: str) -> str:
    import importlib.metadata  # which takes longer than all the rest of this module

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cuda_version(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def _init_status() -> int | None:
    """What `cuInit` gives, or None if there are no bindings or no driver."""
    try:
        from cuda.bindings import driver

        return int(driver.cuInit(0)[0])
    except (ImportError, RuntimeError):
        return None


def has_nvidia_gpu() -> bool:
    """Whether there is one that the user has not hidden, even with no driver or no bindings."""
    if sys.platform == "darwin" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    windows_driver = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32/nvcuda.dll")
    signs = [windows_driver, Path("/usr/lib/wsl/lib/libcuda.so.1"), *Path("/dev").glob("nvidia[0-9]*")]
    cards = Path("/sys/bus/pci/devices").glob("*")
    return (
        any(map(os.path.exists, signs))
        or any(map(_is_nvidia_gpu, cards))
        or _init_status() not in (None, _STUB_LIBRARY, _NO_DEVICE)
    )


def _is_nvidia_gpu(card: Path) -> bool:
    try:
        return (card / "vendor").read_bytes().startswith(b"0x10de") and (card / "class").read_bytes()[:4] == b"0x03"
    except OSError:
        return False


def lacks_cuda() -> str | None:
    if sys.platform == "darwin":
        return "macOS has no CUDA"
    try:
        from cuda import bindings

        from ikun.emit.host.cuda.driver import current_gpu
    except ImportError:
        return f'{_install("cuda")}, or "ikun-studio[cuda12]" with a driver before 580'
    from ikun.emit.host.cuda.nvrtc import OLDEST_FOR_CUDA_13, NvrtcError, nvrtc_for

    status = _init_status()
    if status in (None, _STUB_LIBRARY):
        return _NO_DRIVER
    if status == _NO_DEVICE:
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        return f"the NVIDIA driver finds no GPU{': see whether CUDA_VISIBLE_DEVICES hides it' if hidden else ''}"
    try:
        gpu = current_gpu()
    except RunError as error:
        return str(error) if type(error) is not RunError else f"{error}: see whether nvidia-smi works, or reboot"
    major, has = gpu.driver_version // 1000, f"the driver is for {_cuda_version(gpu.driver_version)}"
    if major < 12:
        return f"{has}: install one for CUDA 12 or 13 (525 or later)"
    if gpu.capability < _OLDEST_CAPABILITY:
        return f"this GPU is {gpu.architecture}, and the kernels need sm_{_OLDEST_CAPABILITY} (Pascal) or later"
    extra = "cuda12" if major < 13 or gpu.capability < OLDEST_FOR_CUDA_13 else "cuda"
    mend = f'pip install -U "ikun-studio[{extra}]"' + (
        ", or install a driver for CUDA 13 (580 or later)" * (major < 13)
    )
    if int(bindings.__version__.partition(".")[0]) > major:
        return f"{has}, and cuda-bindings {bindings.__version__} needs a later one: {mend}"
    try:
        nvrtc_for(gpu.architecture, major)
    except NvrtcError as error:
        return f"{str(error).partition(':')[0]}: {mend}"
    return None


def cuda_architecture() -> int:
    from ikun.emit.host.cuda.driver import current_gpu

    return current_gpu().capability


def describe_cuda() -> dict[str, str]:
    """For a bug report: as much as can be found out, even if the device cannot be used."""
    from ikun.emit.host.cuda.nvrtc import NvrtcError, installed_nvrtcs, nvrtc_for

    facts, compiler = {}, next(installed_nvrtcs(), None)
    if _init_status() == 0:
        from cuda.bindings import driver

        from ikun.emit.host.cuda.driver import checked, current_gpu

        try:
            gpu = current_gpu()
            facts["GPU"] = checked(driver.cuDeviceGetName(256, gpu.device)).partition(b"\0")[0].decode(errors="replace")
            facts["architecture"] = f"{gpu.architecture}, {gpu.attribute('MULTIPROCESSOR_COUNT')} SMs"
            facts["memory"] = f"{checked(driver.cuDeviceTotalMem(gpu.device)) / 2**30:.1f} GiB"
            facts["driver"] = _cuda_version(gpu.driver_version)
            compiler = nvrtc_for(gpu.architecture, gpu.driver_version // 1000)
        except (RunError, NvrtcError) as error:
            facts["problem"] = str(error)
    return facts | {
        "NVRTC": compiler.version if compiler else "not installed",
        "cuda-bindings": version_of("cuda-bindings"),
    }


def has_apple_gpu() -> bool:
    from ikun.emit.host.metal.apple import is_apple_silicon

    return is_apple_silicon()


def metal_device() -> Any:
    """None if there is none. Without a window server there may be no default device."""
    import Metal

    return Metal.MTLCreateSystemDefaultDevice() or next(iter(Metal.MTLCopyAllDevices()), None)


def lacks_metal() -> str | None:
    try:
        device = metal_device()
    except ImportError:
        return _install("metal") if sys.platform == "darwin" else "it needs a Mac"
    if device is None:
        return "this Mac has no Metal device"
    if sys.platform == "darwin" and int(platform.release().partition(".")[0]) < 22:  # Darwin's: mac_ver may say 10.16
        return "it needs macOS 13 or later, for Metal 3"
    # Intel's GPUs choose a width of 8 to 32 for each pipeline, and many of AMD's have 64.
    if not device.name().startswith("Apple"):
        return f"the kernels need Apple silicon's SIMD groups of {SIMD_WIDTH} threads, and this GPU is {device.name()}"
    return None


def describe_metal() -> dict[str, str]:
    """For a bug report: as much as can be found out, even if the device cannot be used."""
    facts = {}
    with contextlib.suppress(ImportError):
        if (device := metal_device()) is not None:
            families = [
                number for number in range(1, 16) if device.supportsFamily_(1000 + number)
            ]  # MTLGPUFamilyApple1 on
            facts["GPU"] = str(device.name())
            facts["architecture"] = f"Apple{max(families)}" if families else "not Apple's"
            facts["memory"] = f"{device.recommendedMaxWorkingSetSize() / 2**30:.1f} GiB"
    return facts | {"macOS": platform.mac_ver()[0] or "none", "PyObjC": version_of("pyobjc-framework-Metal")}
