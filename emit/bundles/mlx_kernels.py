"""Metal source as `mx.fast.metal_kernel` takes it: a header, and for each kernel a body whose signature MLX writes."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ikun.emit import Compiled
from ikun.lowering import plan as steps
from ikun.lowering.plan import Plan


class Kernel(NamedTuple):
    entry: str
    name: str  # MLX keeps one library for each name
    inputs: list[str]
    outputs: list[str]
    attribute: str  # for the end of the header: without it, M1 and M2 may allow fewer threads than the launch has
    body: str
    uses: str  # as `MlxKernel` has them


def split(compiled: Compiled, updates: Collection[tuple[str, str]]) -> tuple[str, list[Kernel]]:
    """`updates` are those of `in_place_updates`, each by a launch of one threadgroup."""
    # The info struct arrives as an array, in device memory. MLX takes these two words for attributes wherever they are.
    source = re.sub(r"\bconstant (\w+)&", r"const device \1&", compiled.source)
    lines = re.sub(r"grid_(size|origin)", r"grid0_\1", source).split("\n")
    inside = {line for span in compiled.entries.values() for line in span}
    shared = (text for line, text in enumerate(lines) if line not in inside and not text.startswith("#include"))
    # MLX's own header comes first, and has helpers of its own.
    header = "#include <metal_stdlib>\n\nnamespace ikun {\n\n" + "\n".join(shared).strip() + "\n\n}\n"
    faults, digest = _fault_buffers(compiled.plan), hashlib.sha256(source.encode(errors="replace")).hexdigest()[:8]
    kernels = {}
    for launch in compiled.plan.launches:
        uses = "".join(
            "r" if name not in launch.written else "f" if name in faults else "wu"[(launch.name, name) in updates]
            for name in launch.buffers
        )
        inputs = [
            f"ikun_{'old' if use == 'u' else 'buffer'}{slot}" for slot, use in enumerate(uses + "r") if use in "ru"
        ]
        outputs = [f"ikun_buffer{slot}" for slot, use in enumerate(uses) if use != "r"]
        for entry in (variant.entry for variant in launch.variants):
            text = "\n".join(lines[line] for line in compiled.entries[entry])
            attribute = "".join(re.findall(r"^\[\[max_total_threads_per_threadgroup\(\d+\)\]\]", text, re.M)) + "\n"
            kernels[entry] = Kernel(entry, f"{entry}_{digest}", inputs, outputs, attribute, _body(text, uses), uses)
    return re.sub(r"\n{3,}", "\n\n", header), list(kernels.values())


_COPY_OLD_VALUES = """\
for (int at = thread_index_in_threadgroup; at < ikun_old@_shape[0];
     at += threads_per_threadgroup.x * threads_per_threadgroup.y * threads_per_threadgroup.z)
    ikun_buffer@[at] = ikun_old@[at];
threadgroup_barrier(mem_flags::mem_device);"""


def _body(entry: str, uses: str) -> str:
    """The entry point's statements, after a local variable for each of its parameters."""
    parts = re.search(r"^(?:\[\[.*\]\]\s*)?kernel void \w+\(([^{]*)\)\s*\{\n?((?s:.*))\}", entry, re.M)
    assert parts, entry
    lines = ["using namespace ikun;"]
    for type_, name, attribute in re.findall(r"\s*(.*?)\s*(\w+) \[\[(.*?)\]\],?", parts[1], re.S):
        if slot := re.fullmatch(r"buffer\((\d+)\)", attribute):
            attribute = f"{'*' * ('&' in type_)}({type_.replace('&', '*')})ikun_buffer{slot[1]}"
        if name != attribute:
            lines.append(f"{type_} {name} = {attribute};")
    for updated in (str(index) for index, use in enumerate(uses) if use == "u"):
        lines += _COPY_OLD_VALUES.replace("@", updated).split("\n")
    return "".join(f"    {line}\n" for line in lines) + parts[2].rstrip() + "\n"


def _fault_buffers(plan: Plan) -> set[str]:
    return {step.buffer for step in steps.flatten(plan.steps) if isinstance(step, steps.Report)}


def in_place_updates(plan: Plan) -> set[tuple[str, str]]:
    """Each launch's name with each buffer that it writes while the values so far may still matter."""
    exempt = _fault_buffers(plan)
    exempt |= {step.buffer for step in steps.flatten(plan.steps) if isinstance(step, steps.Allocate) and step.counter}
    updates: set[tuple[str, str]] = set()

    def follow(some: Sequence[steps.Step], filled: set[str]) -> set[str]:
        for step in some:
            match step:
                case steps.Allocate() | steps.Zero():
                    filled = filled - {step.buffer}
                case steps.Copy():
                    filled = filled | {step.target}
                case steps.Swap():  # the first takes the round's result; the second is left with what it replaces
                    filled = (filled | {step.first}) - {step.second}
                case steps.Launch():
                    updates.update((step.name, name) for name in (step.written - step.whole) & filled - exempt)
                    filled = filled | step.written
                case steps.Branch():
                    filled = follow(step.then, filled) | follow(step.otherwise, filled)
                case steps.While():
                    filled = follow(step.test, filled)
                    filled = filled | follow([*step.body, *step.test] * 2, filled)
                case steps.Fork():
                    filled = follow(step.steps, filled)
        return filled

    follow(plan.steps, {name for name, buffer in plan.buffers.items() if buffer.role == "input"})
    return updates
