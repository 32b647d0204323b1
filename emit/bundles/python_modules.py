"""The `torch`, `cupy` and `mlx` bundles: the plan as Python, below the very modules that the devices run it with."""

import ast
import builtins
import hashlib
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, NamedTuple

from ikun.emit import Compiled
from ikun.emit.bundles import mlx_kernels, torch_operator
from ikun.emit.bundles.subject import Subject, as_ascii, described, plain
from ikun.emit.launchers.interface import Names, unfit_for_device_arrays
from ikun.emit.launchers.python import PlanPrinter, define
from ikun.lowering.plan import Plan, Record
from ikun.lowering.plan.memory import PLAN_MEMORY
from ikun.model.ir.scalars import BF16, Scalar

_TEMPLATE_NAMES: tuple[str, ...] = (
    "CUDA_SOURCE",
    "METAL_SOURCE",
    "KERNELS",
    "RunError",
    "outputs",
    "host",
    "device",
    "torch",
    "mx",
)
_TEMPLATE_NAMES += ("VARIANTS", "variant_for", "leading_axes", "flatten_leading", "restore_leading", "write_back")


class Carried(NamedTuple):
    """The text of some of `emit.host`'s modules, joined."""

    imports: list[str]
    cuda_imports: list[str]
    code: str
    names: set[str]


def _with_imported(modules: Iterable[str], texts: dict[str, str]) -> dict[str, str]:
    """Adds the text of each module, after that of the others which it imports."""
    for module in modules:
        if module not in texts:
            text = files("ikun.emit.host").joinpath(f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
            _with_imported(re.findall(r"^from ikun\.emit\.host\.(\S+)", text, re.M), texts)
            texts[module] = text
    return texts


def carried(*modules: str) -> Carried:
    plain_imports: set[str] = set()
    from_imports: dict[str, set[str]] = {}
    parts, names = [], set(_TEMPLATE_NAMES)
    for text in _with_imported(modules, {}).values():
        tree = ast.parse(text)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                plain_imports.add(ast.unparse(node))
            elif node.module and not node.module.startswith("ikun."):
                from_imports.setdefault(node.module, set()).update(alias.name for alias in node.names)
            names.update(alias.asname or alias.name for alias in node.names)
        names.update(re.findall(r"^(?:def |class )?(\w+)", text, re.M))
        code = "\n".join(text.splitlines()[imports[-1].end_lineno :]).strip()
        parts.append(f"# {ast.get_docstring(tree)}\n\n\n{re.sub(r'  # type: ignore.*', '', code)}\n")
    lines = sorted(plain_imports) + [f"from {m} import {', '.join(sorted(n))}" for m, n in sorted(from_imports.items())]
    lines.sort(key=lambda line: line.split()[1].partition(".")[0] not in sys.stdlib_module_names)
    cuda = [line for line in lines if line.startswith("from cuda.")]
    return Carried([line for line in lines if line not in cuda], cuda, "\n\n".join(parts), names)


def string_literal(text: str) -> str:
    """On as many lines as it has, where that cannot change what it means."""
    is_safe = "'''" not in text and text.endswith("\n") and all(line.isprintable() for line in text.split("\n"))
    return f"r'''{text}'''" if is_safe else repr(text)


def _checked(subject: Subject, compiled: Compiled) -> Plan:
    plan = compiled.plan
    if any(buffer.place == "host" for buffer in plan.buffers.values()) or compiled.host_source:
        raise subject.refusal("part of it runs in a CpuContext, which only the source and cmake bundles take")
    if reason := unfit_for_device_arrays(plan):
        raise subject.refusal(reason)
    if subject.kind != "torch" and (dtype := _fp8_array(plan)):
        raise subject.refusal(f"{subject.kind} has no {dtype} arrays. Hold their bits as u8, and use bitcast")
    define(PlanPrinter(plan).module())  # refuses now what Python would refuse on import
    return plan


def _fp8_array(plan: Plan) -> Scalar | None:
    """Only PyTorch has such arrays, and only for CUDA. A table is bytes in every library."""
    elements = (buffer.element for buffer in plan.buffers.values() if buffer.role != "table")
    types = (dtype for one in elements for _, dtype in (one.fields if isinstance(one, Record) else [("", one)]))
    return next((dtype for dtype in types if dtype.is_fp8), None)


def _module(subject: Subject, plan: Plan, parts: Carried, **values: Any) -> dict[str, Any]:
    """The values for the templates."""
    printer = PlanPrinter(plan)
    # The function and its parameters hide nothing that the module itself uses.
    taken = (
        parts.names | printer.names.taken | {name for name in vars(builtins) if re.search(rf"\b{name}\b", parts.code)}
    )
    function = Names(taken | {"keep_for_backward", "differentiate", "require_zero", "ml_dtypes", "tuple"})(
        0, subject.name
    )
    names = Names(
        [
            *_TEMPLATE_NAMES,
            "CupyHost",
            "MlxHost",
            "operator",
            "scalars_operator",
            "with_gradient",
            "backward_call",
            "BACKWARD_KERNELS",
            *torch_operator.CHECKS,
        ]
    )
    inputs = [(names(one.name, one.name), one) for one in plan.signature.inputs]
    return (
        {"gradients": []}
        | values
        | {
            "module": f"{subject.name}_{subject.kind}",
            "function": function,
            "parts": parts,
            "inputs": [(name, described(one) + (", updated in place" if one.owned else "")) for name, one in inputs],
            "outputs": [(one.name, plain(one.name), described(one)) for one, _ in plan.outputs],
            "plan": printer.module(),
            "has_fp8": bool(_fp8_array(plan)),  # which opcheck cannot compare
            "has_records": any(
                one.fields[0].path for one in [*plan.signature.inputs, *(one for one, _ in plan.outputs)]
            ),
        }
    )


def module_files(subject: Subject, values: dict[str, Any]) -> dict[str, str]:
    made = {f"{values['module']}.py": subject.render(f"{subject.kind}.py", **values)}
    if subject.case:
        made[f"test_{values['module']}.py"] = subject.render("test.py", **values)
        made[f"{values['module']}.answers.json"] = subject.case.as_json()
    notes = [plain(note) for note in subject.notes]
    return made | {subject.readme: subject.render("python.md", **values, notes=notes, tested=bool(subject.case))}


def torch(subject: Subject, is_derived: bool, backwards: Sequence[Subject]) -> dict[str, Any]:
    def versions(one: Subject, prefix: str) -> list[dict[str, Any]]:
        metal = one.if_it_can("metal")
        if metal and (dtype := _fp8_array(metal.plan)):
            one.notes.append(f"There is no Metal version: PyTorch has no {dtype} tensors on MPS.")
            metal = None
        return [
            {
                "target": compiled.target,
                "source": string_literal(compiled.source),
                "prefix": f"{prefix}{compiled.target}_",
                "plan": _checked(one, compiled),
                "code": PlanPrinter(compiled.plan, f"{prefix}{compiled.target}_").module(),
            }
            for compiled in (one.if_it_can("cuda", must=not metal), metal, one.if_it_can("cpu"))
            if compiled
        ]

    own = versions(subject, "")
    operators, gradients = [torch_operator.Operator(subject.name, "", own)], []
    for prefix, backward in zip(("", torch_operator.WITH_SCALARS), backwards):
        forward, back, gradient = torch_operator.with_gradient(
            subject, prefix, own, versions(backward, f"{prefix}backward_")
        )
        operators = [*(operators if prefix else []), forward, back]
        # A derived graph leaves out only the gradients that make no difference.
        gradients.append(gradient._replace(unread=[]) if is_derived else gradient)
        subject.notes += [note for note in backward.notes if note not in subject.notes]
    parts = carried(*subject.host_modules, "torch.autograd", "torch.cuda", "torch.mps", "torch.cpu")
    parts.names.update(name for operator in operators for name in operator.defined)
    # PyTorch caches what it knows of an operator by name, also on disk: a changed graph must be a new operator.
    text = "".join(version["source"] + version["code"] for operator in operators for version in operator.versions)
    text += repr(gradients)
    namespace = f"{subject.name}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"
    return _module(subject, operators[0].plan, parts, operators=operators, gradients=gradients, namespace=namespace)


def cupy(subject: Subject) -> dict[str, Any]:
    compiled = subject.compiled("cuda")
    plan = _checked(subject, compiled)
    if any(buffer.element is BF16 and buffer.role != "table" for buffer in plan.buffers.values()):
        subject.notes.append("It has bf16 arrays, which need CuPy 14 and the ml_dtypes package.")
    parts = carried(*subject.host_modules, "cupy.raw")
    source = string_literal(as_ascii(compiled.source))
    return _module(subject, plan, parts, source=source, entries=list(compiled.entries), bf16="bfloat16" in source)


def mlx(subject: Subject, backwards: Sequence[Subject]) -> dict[str, Any]:
    plan, forward = _for_mlx(subject, "")
    sets, gradient = [forward], None
    for backward in backwards:
        its, kernels = _for_mlx(backward, "backward_")
        gives = {one.name for one, _ in its.outputs}
        inputs = [one.name for one in plan.signature.inputs]
        learnt = [name for name in inputs if f"grad_{name}" in gives]
        reads, outputs = [one.name for one in its.signature.inputs], [one.name for one, _ in plan.outputs]
        sets, gradient = [forward, kernels], {"inputs": inputs, "outputs": outputs, "reads": reads, "learnt": learnt}
    parts = carried(*subject.host_modules, "metal.mlx", *["metal.mlx_gradient"] * bool(gradient))
    parts.names.update(
        ["BACKWARD_KERNELS", "BACKWARD_METAL_SOURCE", "backward_call", "backward_bind_sizes", "backward_run_plan"]
    )
    return _module(subject, plan, parts, sets=sets, gradients=[gradient] * bool(gradient))


def _for_mlx(subject: Subject, prefix: str) -> tuple[Plan, dict[str, Any]]:
    """The plan, and its kernels and code for the template."""
    # MLX's arrays never change, so an Owned output is a new array like any other.
    inputs, outputs = (
        tuple(replace(one, owned=False) for one in side) for side in (subject.program.inputs, subject.program.outputs)
    )
    subject.program = replace(subject.program, inputs=inputs, outputs=outputs)
    subject.options = replace(subject.options, realigns=False)  # it never says that an input is aligned
    # MLX recycles memory itself, and a buffer that the plan used again would look like an update in place.
    # A scatter that each thread makes for itself is slower than one for them all, but updates nothing in place.
    for skip in ([PLAN_MEMORY.name], [PLAN_MEMORY.name, "batch"]):
        compiled = subject.compiled("metal", skip)
        plan = _checked(subject, compiled)
        updates = mlx_kernels.in_place_updates(plan)
        # One threadgroup can first copy the old values into its new array. Several would race.
        wide = {launch.name for launch in plan.launches if any(each.grid != (1, 1, 1) for each in launch.variants)}
        if not (racing := sorted(update for update in updates if update[0] in wide)):
            break
    else:
        launch, buffer = racing[0]
        raise subject.refusal(f"the kernel {launch} updates {buffer!r} in place, which an MLX kernel cannot do")
    header, kernels = mlx_kernels.split(compiled, updates)
    bodies = [kernel._replace(body=string_literal(kernel.body)) for kernel in kernels]
    code = PlanPrinter(plan, prefix).module()
    return plan, {"prefix": prefix, "header": string_literal(header), "kernels": bodies, "code": code}
