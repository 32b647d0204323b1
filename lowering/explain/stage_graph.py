"""A stage as a graph of its operations, with what its pass changed marked, and a box round each kernel."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ikun.lowering.explain.array_text import INFIX, constant, field_name
from ikun.lowering.explain.cost import is_element, launches_of
from ikun.lowering.explain.diagram import MOST_BOXES, Box, Diagram, Kind, laid_out
from ikun.lowering.explain.listing import plain
from ikun.lowering.explain.nest import Nest, Placed
from ikun.lowering.plan import Launch
from ikun.lowering.trace import Stage
from ikun.model.ir.node import PRIMITIVES, Node
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import BOOL, I64

_UNDRAWN = ("const", "size", "var", "trap")
_PASSED_THROUGH = ("part", "guard", "force")


def stage_graph(stages: Sequence[Stage], position: int) -> Diagram:
    """Once there are kernels, the boxes are those of the last array program, so that nothing moves."""
    programs = [stage.state for stage in stages[: position + 1] if isinstance(stage.state, Program)]
    stage, boxes = stages[position], _boxes(programs[-1])
    groups = {box.group: "" for box in boxes if box.group}
    if not isinstance(stage.state, Program):
        groups = _regroup(boxes, stage.state.plan.launches)
        touched = set[str]().union(*(firing.origins for firing in stage.log.firings))
        if not isinstance(stages[position - 1].state, Program):
            for box in boxes:
                box.mark = "rewritten" if box.group and touched & box.origins else ""
    else:
        groups = {key: f"loop {number}" for number, key in enumerate(groups, 1)}
        if position and stage.changed:
            boxes = _compare(_boxes(programs[-2]), boxes)
    note = f"The last {MOST_BOXES} of {len(boxes):,} operations" if len(boxes) > MOST_BOXES else ""
    return laid_out(boxes[-MOST_BOXES:], groups, note)


def _boxes(program: Program) -> list[Box]:
    """A box for each operation on data. Indexing and the arithmetic of indices are in the arrows."""
    nest = Nest(program.roots)
    owners = launches_of(nest)
    inputs = {node: each for each in program.inputs for node in each.fields.values()}
    boxes: list[Box] = []
    feeds: dict[Placed, list[str]] = {}
    numbers: Counter[str] = Counter()

    def add(box: Box) -> list[str]:
        stem = f"{box.title} {sorted(box.origins)[:3]}"
        numbers[stem] += 1
        box.key = f"{stem} {numbers[stem]}"
        boxes.append(box)
        return [box.key]

    for placed in nest.order:
        node = placed.node
        args = [] if node.op in (*_UNDRAWN, "input", "state") else placed.args[node.bound :]
        args = [*args, *(var.args[0] for var in placed.args[: node.bound] if var.node.op == "var")]
        feeds[placed] = sources = list(dict.fromkeys(key for arg in args for key in feeds[arg]))
        is_address = not sources and node.op in PRIMITIVES and node.dtype in (I64, BOOL)
        is_plain_index = node.op == "index" and not feeds[placed.args[1]]
        is_row = node.op == "tabulate" and is_element(placed)
        if not (node.op in _UNDRAWN + _PASSED_THROUGH or is_address or is_plain_index or is_row):
            kind, title, detail = _describe(node)
            launch = owners[placed.inner or placed.scope]
            origins = frozenset([inputs[node].node]) if node in inputs else node.origins
            feeds[placed] = add(Box("", kind, title, detail, origins, sources, str(id(launch)) if launch else ""))
    fields = [(output, path) for output in program.outputs for path in output.fields]
    for (output, path), root in zip(fields, nest.roots):
        add(Box("", "output", field_name(output.name, path), _type(root.node), frozenset([output.node]), feeds[root]))
    return boxes


def _describe(node: Node) -> tuple[Kind, str, str]:
    label = plain(node.label) if node.label else ""
    match node.op:
        case "input":
            return "input", field_name(*node.attr), _type(node)
        case "tabulate" | "table" | "stack":
            return "array", "array" if node.op == "tabulate" else node.op, _type(node)
        case "reduce" | "prefix":
            return "loop", node.op, node.attr
        case "fold" | "scan" | "while" | "positions" | "sort" | "scatter" | "state":
            return "loop", node.op, label
        case "mark":
            return "mark", node.attr.kind, "" if node.attr.setting is None else plain(str(node.attr.setting))
        case "if" if any(arg.op == "trap" for arg in node.args):
            return "check", "check", ""
        case "index":
            return "operation", "gather", label
        case "cast":
            return "operation", node.dtype.name, label
        case "foreign":
            return "operation", plain(node.attr.function), label
    if node.op not in INFIX:
        return "operation", node.op, label
    left, right = (constant(arg) if arg.op == "const" else "" for arg in node.args)
    return "operation", f"{left} {INFIX[node.op][0]} {right}".strip(), label


def _type(node: Node) -> str:
    sizes = (str(size.attr) if size.op in ("const", "size") else "…" for size in node.shape)
    return f"{node.dtype}[{', '.join(sizes)}]" if node.shape else node.dtype.name


def _compare(before: list[Box], after: list[Box]) -> list[Box]:
    """`after` with its marks, and the boxes that it lost where they stood."""
    now = {box.key: box for box in after}
    heirs = {box.key: box.key for box in before if box.key in now}
    alike: dict[tuple[str, str], list[Box]] = defaultdict(list)
    for box in after:
        box.mark = "" if box.key in heirs else "added"
        for origin in box.origins or ("",):
            alike[box.title, origin].append(box)
    lost = []
    for old in before:
        if old.key not in heirs:
            kin = [box for box in alike[old.title, min(old.origins, default="")] if old.origins <= box.origins]
            heir = next((box for box in kin if box.mark == "added"), None)
            if heir is not None:
                heir.mark = ""
            elif kin and old.kind != "array" and old.kind != "check":
                heir, kin[0].mark = kin[0], "merged"
            else:
                lost.append(old)
            heirs[old.key] = heir.key if heir else old.key
    ghosts = {
        old.key: replace(old, mark="removed", sources=[heirs[key] for key in old.sources], group="") for old in lost
    }
    everything = now | ghosts
    for old in reversed(before):
        user = everything[heirs[old.key]]
        for ghost in (ghosts[key] for key in old.sources if key in ghosts):
            ghost.group = ghost.group or user.group
            if ghost.key not in user.sources:
                user.sources.append(ghost.key)
    order = {heirs[old.key]: place for place, old in enumerate(before)}
    return sorted(everything.values(), key=lambda box: order.get(box.key, len(order)))


def _regroup(boxes: list[Box], launches: list[Launch]) -> dict[str, str]:
    """Puts each loop's boxes into the launch that has most in common with it."""
    origins: dict[str, set[str]] = defaultdict(set)
    for box in boxes:
        if box.kind not in ("input", "output"):
            origins[box.group or box.key] |= box.origins

    serving: dict[str, list[int]] = defaultdict(list)  # the launches of each node
    for number, launch in enumerate(launches):
        for origin in launch.origins:
            serving[origin].append(number)
    homes = {}
    for key, mine in origins.items():
        shared = Counter(number for origin in mine for number in serving[origin])
        if ranked := [(-count, len(launches[number].origins), number) for number, count in shared.items()]:
            homes[key] = launches[min(ranked)[2]].name
    for box in boxes:
        box.group = homes.get(box.group or box.key, "")
    return {launch.name: f"kernel {plain(launch.name)}" for launch in launches}
