"""Compiles CUDA with NVRTC, which needs neither a GPU nor the toolkit."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory


class NvrtcError(RuntimeError):
    pass


class NvrtcOutput(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def run_nvrtc(source: str, architecture: str, *options: str) -> NvrtcOutput:
    """`architecture` is a real one, such as `sm_90`: an older driver loads a newer NVRTC's cubin, but not its PTX."""
    headers = find_nvidia_header_directory("cudart") if "#include" in source else None
    flags = [f"--gpu-architecture={architecture}", "--std=c++17", *options, *([f"-I{headers}"] if headers else [])]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(errors="replace"), b"kernel.cu", 0, [], [])

    def fetch(size_of: Any, get: Any) -> bytes:
        data = bytearray(size_of(program)[1])
        get(program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status:
            raise NvrtcError(log.strip() or status.name)
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode(errors="replace")
        return NvrtcOutput(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
