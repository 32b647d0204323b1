"""Compiles CUDA with NVRTC, which needs neither a GPU nor the toolkit."""

import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Where NVIDIA's wheels put the library and cuda_fp16.h, by CUDA's major version.
NVRTC_WHEELS = {13: ("cu13", "cu13/include"), 12: ("cuda_nvrtc", "cuda_runtime/include")}
OLDEST_FOR_CUDA_13 = 75


class NvrtcError(RuntimeError):
    pass


class NvrtcOutput(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


class Nvrtc:
    """One version of the library. It is called through ctypes, since cuda-bindings takes whichever it finds first."""

    def __init__(self, path: str, headers: str | None) -> None:
        self.library, self.headers = ctypes.CDLL(path), headers
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self.library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self.library.nvrtcGetSupportedArchs(numbers)
        self.major, self.version = major.value, f"{major.value}.{minor.value}"
        self.architectures: list[int] = list(numbers)

    def nearest(self, architecture: str) -> str | None:
        """What to compile for: a GPU also runs the cubins of earlier ones with its major compute capability."""
        wanted = capability(architecture)
        if wanted in self.architectures:
            return architecture
        earlier = [number for number in self.architectures if number // 10 == wanted // 10 and number < wanted]
        return f"sm_{max(earlier)}" if earlier else None

    def compile(self, source: str, architecture: str, *options: str) -> NvrtcOutput:
        """For a real architecture, such as `sm_90`: an older driver loads a newer NVRTC's cubin, but not its PTX."""
        flags = [f"--gpu-architecture={self.nearest(architecture) or architecture}", "--std=c++17", *options]
        flags += [f"-I{self.headers}"] if self.headers else []
        library, program = self.library, ctypes.c_void_p()
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(errors="replace"), b"kernel.cu", 0, None, None)

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            data = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{what}")(program, data)
            return data.raw

        try:
            encoded = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
            status = library.nvrtcCompileProgram(program, len(flags), encoded)
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise NvrtcError(log.strip() or f"NVRTC failed with status {status}")
            return NvrtcOutput(fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode(errors="replace"), log)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def capability(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture) or 0)


@functools.cache
def nvrtc_from_wheel(major: int) -> Nvrtc | None:
    home, headers = NVRTC_WHEELS[major]
    pattern = f"bin/**/nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"lib/libnvrtc.so.{major}"
    roots = [Path(entry, "nvidia") for entry in sys.path]
    for path in (path for root in roots for path in (root / home).glob(pattern)):
        for builtins in path.parent.glob("*nvrtc-builtins*"):  # NVRTC opens it by name alone
            if ".alt" not in builtins.name and builtins.suffix != ".a":
                ctypes.CDLL(str(builtins))
        return Nvrtc(str(path), next((str(root / headers) for root in roots if (root / headers).is_dir()), None))
    return None


@functools.cache
def nvrtc_from_toolkit() -> Nvrtc | None:
    """Conda's, or the system's."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib

        return Nvrtc(load_nvidia_dynamic_lib("nvrtc").abs_path, find_nvidia_header_directory("cudart"))
    except (ImportError, RuntimeError):
        return None


def installed_nvrtcs(newest: int = max(NVRTC_WHEELS)) -> Iterator[Nvrtc]:
    """Those of CUDA `newest` and before, the best first. Each is loaded only when it is reached."""
    yield from filter(None, (nvrtc_from_wheel(major) for major in NVRTC_WHEELS if major <= newest))
    if (found := nvrtc_from_toolkit()) and found.major <= newest:
        yield found


def nvrtc_for(architecture: str, driver_major: int = max(NVRTC_WHEELS)) -> Nvrtc:
    """One that knows the architecture, and whose cubins the driver loads. Otherwise the error says what to install."""
    for found in installed_nvrtcs(driver_major):
        if found.nearest(architecture):
            return found
    is_old = capability(architecture) < OLDEST_FOR_CUDA_13
    suffix = "-cu12" if is_old or driver_major < 13 else ""
    if (other := next(installed_nvrtcs(), None)) is None:
        problem = "NVRTC is not installed"
    elif other.major > driver_major:
        problem = f"the driver is for CUDA {driver_major}, and cannot load what NVRTC {other.version} compiles"
    else:
        problem = f"NVRTC {other.version} does not compile for {architecture}"
    raise NvrtcError(f"{problem}: pip install -U nvidia-cuda-nvrtc{suffix} nvidia-cuda-runtime{suffix}")
