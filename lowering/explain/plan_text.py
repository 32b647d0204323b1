"""The launch plan as text."""

from collections.abc import Iterator, Sequence

from ikun.lowering import plan as steps
from ikun.lowering.explain.listing import Line, plain
from ikun.lowering.plan import Launch, Plan, Step
from ikun.model.ir.size_expr import Expr, describe


def plan_lines(plan: Plan) -> list[Line]:
    lines = [
        Line(f"input {plain(each.name)}{_in(plan.inputs.get(each.name, ()), each.name)}", frozenset([each.node]))
        for each in plan.signature.inputs
    ]
    lines += _block(plan, plan.steps)
    for result in plan.outputs:
        name = result.parameter.name
        lines.append(Line(f"output {plain(name)}{_in(result.buffers, name)}", frozenset([result.parameter.node])))
    return [Line("plan:"), *(line.indented() for line in lines)]


def _in(buffers: Sequence[str], name: str) -> str:
    return "" if set(buffers) <= {name} else f" in {', '.join(map(plain, buffers))}"


def _block(plan: Plan, block: Sequence[Step]) -> Iterator[Line]:
    def under(title: str, body: Sequence[Step]) -> list[Line]:
        return [Line(f"{title}:"), *(line.indented() for line in _block(plan, body))]

    for step in block:
        match step:
            case Launch():
                yield from _launch(step)
            case steps.Branch():
                yield from under(f"if {_show(step.condition)}", step.then)
                yield from under("else", step.otherwise) if step.otherwise else ()
            case steps.While():
                yield from under("loop", step.test) if step.test else ()
                yield from under(f"while {_show(step.condition)}", step.body)
            case steps.Fork():
                yield from under(f"on stream {plain(step.stream)}", step.steps)
            case steps.Require():
                yield Line(f"require {_show(step.condition)}", frozenset([step.fault.node]))
            case _:
                yield Line(_simple(plan, step))


def _launch(launch: Launch) -> Iterator[Line]:
    arguments = [f"write {plain(name)}" if name in launch.written else plain(name) for name in launch.buffers]
    for (name, _), value in zip(launch.info.fields if launch.info else (), map(_show, launch.values)):
        arguments.append(value if value == name else f"{plain(name)}={value}")
    where = " on host" if launch.place == "host" else ""
    yield Line(f"launch {plain(launch.name)}({', '.join(arguments)}){where}:", launch.origins)
    for variant in launch.variants:
        when = "" if variant.when == 1 else f" when {_show(variant.when)}"
        yield Line(f"    {variant.entry}{when}", launch.origins)
        yield Line(f"        grid {_extent(variant.grid)}, block {_extent(variant.block)}", launch.origins)


def _simple(plan: Plan, step: Step) -> str:
    match step:
        case steps.Let():
            return f"let {plain(step.variable.name)} = {_show(step.value)}"
        case steps.Allocate():
            element = plain(plan.buffers[step.buffer].element.name)
            return f"allocate {'counter ' if step.counter else ''}{plain(step.buffer)}: {element}[{_show(step.count)}]"
        case steps.Release() | steps.Zero() | steps.Report():
            return f"{type(step).__name__.lower()} {plain(step.buffer)}"
        case steps.Copy():
            return f"copy {_show(step.bytes)} bytes from {plain(step.source)} to {plain(step.target)}"
        case steps.Swap():
            return f"swap {plain(step.first)}, {plain(step.second)}"
        case steps.Read():
            return f"read {plain(step.variable.name)} from {plain(step.buffer)}"
    assert isinstance(step, steps.Join)
    return f"join {plain(step.stream)}"


def _extent(axes: Sequence[Expr]) -> str:
    used = max((number for number, axis in enumerate(axes) if axis != 1), default=0) + 1
    return _show(axes[0]) if used == 1 else f"({', '.join(map(_show, axes[:used]))})"


def _show(expr: Expr) -> str:
    return " ".join(describe(expr).split())
