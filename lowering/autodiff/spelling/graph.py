"""Writes each array that the gradients need, after those that it reads."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ikun.lowering.autodiff.indices import has_axes
from ikun.lowering.autodiff.recurrence import Traced
from ikun.lowering.autodiff.spelling import folds, reads
from ikun.lowering.autodiff.spelling.arrays import Speller, Written, holes, literal
from ikun.lowering.autodiff.spelling.interface import Interface
from ikun.lowering.autodiff.terms import Axes, Opaque, Terms, body_of
from ikun.lowering.autodiff.ties import PREFIX
from ikun.model.authoring import Operand, Step
from ikun.model.errors import GraphError
from ikun.model.ir.node import Node, nest, walk


class GraphSpeller(Speller):
    """`given` has the arrays that are read from the forward graph's outputs, each with the term that does so."""

    def __init__(self, terms: Terms, outside: Interface, given: Mapping[Node, Node]) -> None:
        super().__init__(terms, outside.writer, outside.boundary.names)
        self._outside, self._given = outside, given
        self._written: dict[Node, Written] = {}
        self._parameters: dict[Node, tuple[str, Step]] = {}  # by a loop's first state, its counter or its first operand
        self._loops: dict[Node, Traced] = {}  # by each of its variables
        self._functions: dict[Node, Step] = {}  # by a loop's counter

    def prepare(self, roots: Iterable[Node]) -> None:
        """Writes all that they need in order, so that no call goes as deep as the graph."""
        roots = list(roots)
        needed = list(walk((root for root in roots if root not in self._given), lambda node: node not in self._given))
        reached = {arg for node in needed for arg in node.args}.union(roots)
        self._outside.declare([*needed, *walk(term for array, term in self._given.items() if array in reached)])
        self._loops = {var: n.attr for n in needed if n.op == "recurrence" for var in n.args[: n.bound]}
        read = {node.args[0] for node in needed if node.op in ("index", "read")}
        for node in needed:
            if not has_axes(node) and node.op != "recurrence" and (node.op != "tabulate" or node in read):
                self.array(node)

    def array(self, array: Node) -> Written:
        if array not in self._written:
            outer, self.origins = self.origins, array.origins
            formals, body = self.terms.formals(array), nest(array)[1]
            written = self.term(self._given[array]) if array in self._given else self._operation(array, body, formals)
            is_own = body.op not in ("index", "hold", "size", "input") and array not in self._given
            if is_own and isinstance(step := written.value, Step) and step.text:
                name = self.terms.hint(array)
                if name in self._outside.boundary.inputs or name in self._outside.boundary.gradients:
                    name = f"{name}_total" if name.startswith(PREFIX) else f"inner_{name}"
                step.name, step.hint = step.name or (name if array.label else None), step.hint or name
            self._written[array], self.origins = written, outer
        return self._written[array]

    def _operation(self, array: Node, body: Node, formals: Axes) -> Written:
        args = body.args
        match body.op:
            case "const":
                return Written(literal(body.attr, body.dtype))
            case "size":
                return self.array(args[0]) if args else Written(self._outside.size(self, body))
            case "input" | "table":
                return Written(self._outside.value(self, body), formals)
            case "state":
                return Written(self._variable(body), formals)
            case "foreign":
                call = self._outside.node(_repeated(body.attr))
                given = [self.typed(self.aligned(arg, formals), arg.dtype) for arg in args]
                return Written(self.node(call.kind, call.data, "called", args=given), formals)
            case "index" | "var":
                return self.term(body, formals)
            case "hold":
                value, axes = self.term(args[0], formals)
                return Written(value if body.attr else self.formula("stop_gradient({})", value), axes)
            case "read":
                return reads.read(self, body, formals, array in self.terms.inside)
            case "total":
                return folds.total(self, body.attr, args[:-1], args[-1], formals)
            case "truediv" if mean := folds.mean(self, body, formals):
                return mean
            case "dot" | "conv" | "running" | "spread":
                written: Written = getattr(folds, body.op)(self, body, formals)
                return written
            case "order" | "kept":
                return folds.positions(self, body, formals)
            case "join":
                items = [self.whole(item, formals[1:]) for item in args[1:]]
                return Written(self.formula(f"array({holes(len(items))})", *items), formals)
            case "final" | "after":
                return Written(self._result(args[0].attr, body.op == "after", body.attr), formals)
        order = self.order_of(max(args, key=lambda arg: len(arg.free)), formals)
        if body.op == "select" and not args[0].free:
            arms = [self.whole(arm, order) for arm in args[1:]]
            return Written(self.formula("{1} if {0} else {2}", self.array(args[0]).value, *arms), order)
        sides = [self.term(arg, order) for arg in args]
        order = tuple(axis for axis in order if any(axis in side.axes for side in sides))
        operands = [self.stretched(side, order) for side in sides]
        if body.op in ("cast", "bitcast"):
            value = self.typed(operands[0], args[0].dtype)
            text = f"{body.dtype}({{}})" if body.op == "cast" else f"bitcast({{}}, '{body.dtype}')"
            is_slight = not order or body_of(args[0]).op == "input"
            return Written((self.phrase if is_slight else self.formula)(text, value), order)
        return Written(self.primitive(body, operands), order)

    def _parameter(self, first: Node, wish: str) -> tuple[str, Step]:
        if first not in self._parameters:
            name = self.names.fresh(wish)
            self._parameters[first] = name, self.writer.node("Symbol", {"name": name}, hint=name)
        return self._parameters[first]

    def _variable(self, variable: Node) -> Step:
        loop = self._loops[variable]
        if loop.condition and variable in loop.states:
            start = self._viewed([loop.inits[loop.states.index(variable)]])
            return self.node("Reg", {}, "state", value=start)
        if variable is loop.counter:
            return self._parameter(variable, "t")[1]
        group, wish = (loop.states, "state") if variable in loop.states else (loop.operands, "item")
        whole = self._parameter(group[0], wish)[1]
        return whole if len(group) == 1 else self.phrase("{}[{}]", whole, group.index(variable))

    def _viewed(self, views: Iterable[Node], function: str = "") -> Operand:
        values = [self.whole(term, axes) for axes, term in map(nest, views)]
        return self.phrase(f"{function}({holes(len(values))})", *values) if values[1:] else values[0]

    def _result(self, loop: Traced, keeps_all: bool, which: int) -> Operand:
        if loop.counter not in self._functions:
            self._functions[loop.counter] = self._repeat(loop) if loop.condition else self._step(loop)
        result = self._functions[loop.counter]
        if not loop.condition:
            rounds = self.phrase("iota({})", self.array(loop.loop.count).value)
            items = self._viewed(loop.elements, "zip") if loop.operands else rounds
            text = f"{'scan' if keeps_all else 'reduce'}({holes(3)}{', associative=True' * bool(loop.operands)})"
            result = self.formula(text, result, self._viewed(loop.inits), items)
        if len(loop.states) == 1:
            return result
        return self.formula("unzip({})[{}]" if keeps_all else "{}[{}]", result, which)

    def _step(self, loop: Traced) -> Step:
        second = self._parameter(loop.operands[0], "item") if loop.operands else self._parameter(loop.counter, "t")
        params = [self._parameter(loop.states[0], "state")[0], second[0]]
        return self.node("Lambda", {"params": params}, "step", body=self._viewed(loop.steps))

    def _repeat(self, loop: Traced) -> Step:
        assert loop.opaque and loop.condition
        _repeated(loop.opaque)
        updates = [
            self.node("StateUpdate", {}, "update", target=self.array(state).value, value=self._viewed([step]))
            for state, step in zip(loop.states, loop.steps)
        ]
        body = self.node("Seq", {}, "updates", items=list(updates)) if updates[1:] else updates[0]
        return self.node("Repeat", {}, "loop", count=self.array(loop.condition).value, body=body)


def _repeated(opaque: Opaque) -> str:
    """The id of the node, if the backward graph can compute its value again."""
    if not opaque.can_repeat or opaque.refusal.node is None:
        message = "the gradient needs its value, and cannot compute that again where a Choice or an Import holds it"
        raise GraphError(replace(opaque.refusal, message=message, mend="Move it out of there."))
    return opaque.refusal.node
