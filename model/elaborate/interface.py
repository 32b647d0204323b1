"""Makes the kernel's inputs and outputs from its Symbols and Exports."""

from collections.abc import Iterable, Sequence

from ikun.model.elaborate.functions import InputUse
from ikun.model.elaborate.hints import InputModifier
from ikun.model.elaborate.inputs import argument
from ikun.model.elaborate.resources import check_references, ownerships, refuse
from ikun.model.elaborate.terms import Term
from ikun.model.elaborate.visitor import LexicalScope, Visitor, label, upstream
from ikun.model.ir.node import Node
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.signature import signature
from ikun.model.ir.trampoline import run
from ikun.model.language.build_context import FAILED, Abandoned, BuildContext, Refusal, Trace
from ikun.model.language.values import Exit, Function, Value, describe, leaves, map_leaves, paths, shape_of
from ikun.model.operators.literals import settle
from ikun.model.operators.sizes import differ


def _place(terms: Sequence[Term], name: str) -> tuple[bool, float, str]:
    """Those that the user has ordered come first, and the rest by name."""
    orders = [order for term in terms if isinstance(order := term.node.data.get("order"), int | float)]
    return not orders, min(orders, default=0), name


class Interface:
    def __init__(self, visitor: Visitor, exports: Iterable[Term]) -> None:
        self.visitor, self.inputs = visitor, visitor.inputs
        self.exports = sorted(exports, key=lambda term: (*_place([term], term.data.get("name", "")), term.node.id))
        self.roots: list[Trace] = []
        self.traces: list[Trace] = []
        self.outputs: dict[str, tuple[BuildContext, Value]] = {}
        self.definitions = 0

    def elaborate(self, name: str) -> Program | None:
        """None if there is a fault, or no output."""
        for export in self.exports:
            self._export(export)
        self.traces = list(upstream(self.roots))
        owners = ownerships(self.traces)
        check_references(self.traces, owners)
        split = {n.name for t in self.traces for n in t.notes if isinstance(n, InputModifier) and n.modifier == "soa"}
        owned = {n for n, how in owners.items() if how in ("Owned", "Linear") and n in self.outputs}
        owned = {name for name in owned if shape_of(self.inputs.value(name))}
        outputs = [self._output(name, name in owned, name in split) for name in self.outputs]
        if not outputs or self.failed():
            return None
        in_place = {output.name: output for output in outputs if output and output.owned}
        split |= {name for name, output in in_place.items() if output.split}
        arguments = {n: self.inputs.argument(n, n in split, n in in_place) for n in self._needed_inputs()}
        program = Program(name, self.visitor.b, tuple(arguments.values()), tuple(filter(None, outputs)))
        for size in signature(program).unbound:
            user = next(name for name in arguments if size in self.inputs.type(name).size_names())
            trace = Trace(self.inputs.declarations[user][0], None, arguments[user].node)
            message = f"no input gives the size '{size}': it cannot be found from {self.inputs.type(user)}"
            refuse(
                trace, message, f"Use '{size}' by itself in some input's type, or add an integer input of that name."
            )
            self.traces.append(trace)
        return None if self.failed() else program

    def failed(self) -> bool:
        return any(trace.effects & FAILED for trace in self.traces)

    def _export(self, export: Term) -> None:
        ctx = self.visitor.root_context(export)
        self.roots.append(ctx.trace)
        value = run(self.visitor.visit(export, LexicalScope({}), ctx))
        name = export.data.get("name", "")
        if isinstance(value, Function):
            self.definitions += 1
        elif name in self.outputs and name:
            other = self.outputs[name][0].trace.node
            refuse(ctx.trace, f"there are two outputs named '{name}': this, and node '{other}'", "Rename one.")
        else:
            self.outputs[name] = ctx, value

    def _output(self, name: str, owned: bool, input_is_split: bool) -> Argument | None:
        ctx, value = self.outputs[name]
        ctx.b.origins = frozenset({ctx.trace.node})
        try:
            if isinstance(value, Exit):
                raise Refusal("a Return stands outside any Lambda", "Wire its value straight to the Export.")
            value = settle(ctx, value, "an output")
            owned = owned and self._fits_its_input(ctx, name, value)
        except Refusal as refusal:
            ctx.note(refusal, FAILED)
            return None
        except Abandoned:
            return None
        layout = _layout_next_to(ctx.trace)
        if layout:
            value = map_leaves(
                value, lambda node: node.args[0] if node.op == "mark" and node.attr.kind == layout else node
            )
        label(value, name)
        split = len(leaves(value)[0].shape) > 0 and (layout == "soa" or (owned and input_is_split))
        return argument(name, ctx.trace.node, ctx.seal(value), split and not isinstance(value, Node), owned)

    def _fits_its_input(self, ctx: BuildContext, name: str, value: Value) -> bool:
        """Whether an output can be stored in the Owned input of its name."""
        old = self.inputs.value(name)
        pairs = list(zip(leaves(old), leaves(value)))
        is_alike = [path for path, _ in paths(old)] == [path for path, _ in paths(value)] and all(
            a.dtype is b.dtype and len(a.shape) == len(b.shape) and not any(map(differ, a.shape, b.shape))
            for a, b in pairs
        )
        if not is_alike:
            message = f"the output is {describe(value)}, but is stored in the Owned input '{name}', {describe(old)}"
            raise Refusal(message, "Give it that type, or another name.")
        if any(a.shape != b.shape for a, b in pairs):
            ctx.warn(f"its size may differ from that of the Owned input '{name}', so it gets memory of its own")
            return False
        return True

    def _needed_inputs(self) -> list[str]:
        inputs = self.inputs
        used = {note.name for trace in self.traces for note in trace.notes if isinstance(note, InputUse)}
        return sorted(inputs.needed(used), key=lambda name: _place(inputs.declarations[name], name))


def _layout_next_to(root: Trace) -> str | None:
    trace = root
    while trace.children and (trace is root or trace.term.kind in ("Export", "Wire", "WithConstraint", "WithContext")):
        trace = trace.children[-1]
    return {"SoALayout": "soa", "SoAMap": "soa", "AoSLayout": "aos"}.get(trace.term.kind if trace.term else "")
