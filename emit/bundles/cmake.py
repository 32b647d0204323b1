"""The `cmake` bundle: a launcher behind a plain C++ header, and an example that checks it."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from ikun.emit.bundles.answers import Case
from ikun.emit.bundles.subject import Subject, as_ascii, described, plain
from ikun.emit.host.cuda.assertion import assertion_kernel, string_literal
from ikun.emit.launchers.cpp import CppPrinter, c_type
from ikun.emit.launchers.interface import type_text
from ikun.lowering.plan import Record
from ikun.model.ir.scalars import Scalar

# One CMakeLists.txt builds all the kernels in its folder.
SHARED = (
    ("CMakeLists.txt", "The folder's own CMakeLists.txt is left as it is: include() the .ikun.cmake file there."),
)


def files(subject: Subject) -> dict[str, str]:
    compiled = subject.compiled("cuda")
    plan, printer = compiled.plan, CppPrinter(compiled.plan)
    body = printer.body()
    if compiled.host_source:
        subject.notes.append("The code of its CpuContext needs GCC or Clang, so on Windows it needs WSL.")
    # In a namespace and with C++ linkage, the kernels of two bundles can have one name.
    kernels = re.sub(r'^extern "C" ', "", compiled.source, flags=re.M)
    kernels = re.sub(
        r"^#ifndef __CUDACC_RTC__\n#undef NDEBUG.*\n.*\n#endif\n\n", "", kernels, flags=re.M
    )  # the launcher's own
    include = re.compile(r"^#include <cuda_\w+\.h>\n", re.M)
    inputs = [
        (f"{'' if one.owned else 'const '}{printer.element(name)}*", printer.buffer(name), one)
        for one in plan.signature.inputs
        for name in plan.inputs.get(one.name, ())
    ]
    outputs = [
        (printer.element(name), printer.output(name), plain(type_text(field.shape)), len(field.shape))
        for one, buffers in plan.outputs
        for name, field in zip(buffers, one.fields)
        if plan.buffers[name].role != "input"
    ]
    elements = (buffer.element for buffer in plan.buffers.values())
    values: dict[str, Any] = {
        "pointers": [(type_, name, described(one) + ", updated in place" * one.owned) for type_, name, one in inputs],
        "scalars": [(c_type(printer.dtypes[one]), printer.variable(one)) for one in printer.given],
        "outputs": outputs,
        "records": {printer.record(one): printer.members(one) for one in elements if isinstance(one, Record)},
        "kernels": include.sub("", kernels).strip(),
        "includes": "".join(include.findall(kernels)),
        "faults": [string_literal(fault.message) for fault in plan.faults],
        "assertion": assertion_kernel([fault.message for fault in plan.faults]).replace(
            'extern "C" __global__', "__global__"
        ),
        "body": body,
        "has_host_code": bool(compiled.host_source),
        "cases": [_case(printer, each) for each in (subject.case, *subject.case.more)] if subject.case else [],
        "notes": [plain(note) for note in subject.notes],
    }
    values["narrow"] = re.search(
        "__half|__nv_bfloat16|__nv_fp8", repr([values[key] for key in ("pointers", "scalars", "outputs", "records")])
    )
    name = subject.name
    code = {f"{name}.hpp": "launcher.h", f"ikun_{name}.cu": "launcher.cu", f"{name}_example.cpp": "example.cpp"}
    others = {f"{name}.ikun.cmake": "kernel.cmake", "CMakeLists.txt": "CMakeLists.txt", subject.readme: "cmake.md"}
    made = {file: subject.render(template, **values) for file, template in (code | others).items()}
    return made | {file: as_ascii(made[file]) for file in code}


def _case(printer: CppPrinter, case: Case) -> dict[str, Any]:
    plan = printer.plan

    def columns(buffers: tuple[str, ...], fields: list[dict[str, Any]]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """Each buffer, with the offset, type and values of each field in it."""
        for name, field in zip(buffers, fields):
            element = plan.buffers[name].element
            inside = zip(element.offsets, fields) if isinstance(element, Record) else [(0, field)]
            types = [dtype for _, dtype in element.fields] if isinstance(element, Record) else [element]
            yield name, [_column(offset, dtype, one) for (offset, one), dtype in zip(inside, types)]

    arrays = {name: [field for field in fields if field["shape"]] for name, fields in case.inputs.items()}
    checks = []
    for one, buffers in plan.outputs:
        for name, inside in columns(buffers, case.outputs[one.name]):
            is_owned = plan.buffers[name].role == "input"
            checks.append((f"inputs.{printer.buffer(name)}" if is_owned else f"outputs.{printer.output(name)}", inside))
    return {
        "scalars": [
            (printer.variable(one), f"{c_type(printer.dtypes[one])}({_literal(value, printer.dtypes[one])})")
            for one, value in zip(printer.given, case.variables)
        ],
        "arrays": [
            (printer.buffer(name), printer.element(name), inside)
            for one in plan.signature.inputs
            for name, inside in columns(plan.inputs.get(one.name, ()), arrays[one.name])
        ],
        "checks": checks,
        "outliers": case.outliers,
        "offset": case.offset,
        "title": plain(case.title or "the small sample"),
    }


def _column(offset: int, dtype: Scalar, field: dict[str, Any]) -> dict[str, Any]:
    text = textwrap.fill(", ".join(_literal(value, dtype) for value in field["values"]), 108, subsequent_indent=" " * 8)
    return field | {
        "count": math.prod(field["shape"]),
        "start": field.get("start", 0),
        "step": field.get("step", 1),
        "offset": offset,
        "type": c_type(dtype),
        "as": "float" if dtype.is_fp8 else c_type(dtype.working),
        "text": text,
    }


def _literal(value: Any, dtype: Scalar) -> str:
    if dtype.is_float:
        text = str(float(value))
        return {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}.get(text, text + "f" * (dtype.bytes < 8))
    if dtype.family == "bool":
        return str(value).lower()
    return "INT64_MIN" if value == -(1 << 63) else f"{value}{'u' * (dtype.family == 'unsigned')}"
