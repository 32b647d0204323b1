"""What differs between the simulators: how each language is compiled, its limits, and how a kernel is entered."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ikun.runtime.simulator import ptx
from ikun.runtime.toolchain import CompileError


@dataclass(frozen=True)
class Parameter:
    name: str
    slot: int
    is_pointer: bool  # else a struct or a scalar, whose bytes the launch gives
    read_only: bool


@dataclass(frozen=True)
class Entry:
    name: str
    parameters: tuple[Parameter, ...]
    max_threads: int
    arguments: tuple[str, ...]  # C++ that makes each from the engine's variables

    def wrapper(self) -> str:
        return f'extern "C" void ikun_sim_entry_{self.name}() {{ {self.name}({", ".join(self.arguments)}); }}'


@dataclass(frozen=True)
class Dialect:
    flags: tuple[str, ...]
    entries: Callable[[str], Iterator[Entry]]
    shared_bytes: int
    resident_blocks: int
    max_grid: tuple[int, int, int]
    contraction_pragma: str = ""  # a pattern that finds how far the source lets a compiler contract
    translated: Callable[[str], str] = str  # the source, with what only a GPU can run as calls of the engine

    def contraction_flag(self, source: str) -> str:
        """Unless the source forbids it, a GPU's compiler contracts across statements."""
        modes = re.findall(self.contraction_pragma, _without_comments(source)) if self.contraction_pragma else []
        return f"-ffp-contract={modes[-1] if modes else 'fast'}"


def _without_comments(source: str) -> str:
    return re.sub(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', lambda m: " " if m[1] else m[0], source, flags=re.S)


def _declarations(parameters: str) -> Iterator[tuple[str, str, str]]:
    """The type, name and attribute of each parameter."""
    for declaration in re.split(r",(?![^<]*>)", parameters):
        if parts := re.fullmatch(r"\s*(.*?[\s*&>])\s*(\w+)\s*(?:\[\[(.*)\]\])?\s*", declaration, re.S):
            yield parts[1].strip(), parts[2], (parts[3] or "").strip()


def _points_to_const(type_: str) -> bool:
    return bool(re.search(r"\bconst(ant)?\b", type_.rpartition("*")[0]))


def _cuda_entries(source: str) -> Iterator[Entry]:
    pattern = r"__global__\s+((?:void\s+|__launch_bounds__\s*\([^)]*\)\s*)+)(\w+)\s*\(([^{;]*)\)\s*\{"
    for specifiers, name, declarations in re.findall(pattern, _without_comments(source)):
        parameters, arguments = [], []
        for slot, (type_, parameter, _) in enumerate(_declarations(declarations)):
            is_pointer = "*" in type_
            parameters.append(Parameter(parameter, slot, is_pointer, not is_pointer or _points_to_const(type_)))
            arguments.append(f"({type_})" if is_pointer else f"*({type_}*)")
            arguments[-1] += f"ikun_sim_arguments[{slot}]"
        bound = re.search(r"\(\s*(\d+)", specifiers)
        yield Entry(name, tuple(parameters), int(bound[1]) if bound else 1024, tuple(arguments))


def _position(formula: str) -> str:
    return ", ".join(formula.replace("@", axis) for axis in "xyz")


_THREAD_INDEX = (
    "ikun_sim_thread.x + ikun_sim_block_size.x * (ikun_sim_thread.y + ikun_sim_block_size.y * ikun_sim_thread.z)"
)
_METAL_POSITIONS = {
    "thread_position_in_grid": _position("ikun_sim_block.@ * ikun_sim_block_size.@ + ikun_sim_thread.@"),
    "thread_position_in_threadgroup": _position("ikun_sim_thread.@"),
    "threadgroup_position_in_grid": _position("ikun_sim_block.@"),
    "threads_per_grid": _position("ikun_sim_grid_size.@ * ikun_sim_block_size.@"),
    "threads_per_threadgroup": _position("ikun_sim_block_size.@"),
    "threadgroups_per_grid": _position("ikun_sim_grid_size.@"),
}
_METAL_SCALARS = {
    "thread_index_in_threadgroup": _THREAD_INDEX,
    "thread_index_in_simdgroup": "ikun_sim_lane",
    "simdgroup_index_in_threadgroup": f"({_THREAD_INDEX}) / 32",
    "threads_per_simdgroup": "32",
    "simdgroups_per_threadgroup": "(ikun_sim_block_size.x * ikun_sim_block_size.y * ikun_sim_block_size.z + 31) / 32",
}
METAL_BUFFER_SLOTS = 31


def _metal_entries(source: str) -> Iterator[Entry]:
    pattern = r"((?:\[\[[^\]]*\]\]\s*)*)\bkernel\s+void\s+(\w+)\s*\(([^{;]*)\)\s*\{"
    for attributes, name, declarations in re.findall(pattern, _without_comments(source)):
        parameters: list[Parameter] = []
        arguments, ranks = [], set()
        for type_, parameter, attribute in _declarations(declarations):
            integer = re.fullmatch(r"(?:const )?u(?:int|short)([23]?)", type_)
            if bound := re.fullmatch(r"buffer\((\d+)\)", attribute):
                slot, is_pointer = int(bound[1]), "*" in type_
                if slot >= METAL_BUFFER_SLOTS or any(slot == other.slot for other in parameters):
                    raise CompileError(f"{name}: buffer({slot}) is taken, or past Metal's {METAL_BUFFER_SLOTS} slots")
                pointer = type_.replace("&", "*")
                parameters.append(Parameter(parameter, slot, is_pointer, _points_to_const(pointer)))
                arguments.append(f"{'' if is_pointer else '*'}({pointer})ikun_sim_arguments[{slot}]")
            elif integer and attribute in _METAL_POSITIONS:
                ranks.add(integer[1])
                arguments.append(f"ikun_sim::position<{type_.removeprefix('const ')}>({_METAL_POSITIONS[attribute]})")
            elif integer and not integer[1] and attribute in _METAL_SCALARS:
                arguments.append(_METAL_SCALARS[attribute])
            else:
                raise CompileError(f"{name}: `{type_} {parameter}` needs an attribute that fits its type")
        if len(ranks) > 1:
            raise CompileError(f"{name}: positions and sizes must all be scalars, or all vectors of one length")
        bound = re.search(r"max_total_threads_per_threadgroup\((\d+)", attributes)
        yield Entry(name, tuple(parameters), int(bound[1]) if bound else 1024, tuple(arguments))


_OPENCL_FEATURES = "-all,+cl_khr_fp16,+__opencl_c_generic_address_space,+__opencl_c_program_scope_global_variables"

DIALECTS = {
    "cuda": Dialect(
        flags=("-x", "c++", "-std=c++17", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
        entries=_cuda_entries,
        shared_bytes=48 * 1024,
        resident_blocks=48,  # more than a warp looks back over in one step
        max_grid=(2**31 - 1, 65535, 65535),
        translated=ptx.translated,
    ),
    "metal": Dialect(
        flags=(
            *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant"),
            *("-Xclang", f"-cl-ext={_OPENCL_FEATURES}", "-Xclang", "-ffake-address-space-map"),
            *("-Werror=unknown-attributes", "-Werror=implicit-float-conversion"),
        ),
        entries=_metal_entries,
        shared_bytes=32 * 1024,
        resident_blocks=1,  # Metal promises no progress between threadgroups
        max_grid=(2**32 - 1,) * 3,
        contraction_pragma=r"#pragma METAL fp contract\((off|on|fast)\)",
    ),
}
