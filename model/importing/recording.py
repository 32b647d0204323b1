"""The graph that is being imported. Each step is typed by the elaborator as it is made, so a fault has a line."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ikun.model.authoring import GraphWriter, Step
from ikun.model.authoring.grouping import Names
from ikun.model.authoring.steps import FramePath, spelt
from ikun.model.document.graph import Graph
from ikun.model.document.graph import Node as GraphNode
from ikun.model.elaborate import elaborate
from ikun.model.elaborate.inputs import Inputs, build_value
from ikun.model.elaborate.terms import Linker
from ikun.model.elaborate.visitor import BASE_VISITS, LexicalScope, Visitor, upstream
from ikun.model.errors import GraphError, Severity
from ikun.model.importing.places import Place, name_steps
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, walk
from ikun.model.ir.scalars import F32, F64, I64, Scalar
from ikun.model.ir.size_expr import OPERATIONS
from ikun.model.ir.trampoline import run
from ikun.model.language import values
from ikun.model.language.build_context import FAILED, Refusal
from ikun.model.language.types import parse_type
from ikun.model.operators.sizes import normal, widened

_SIZE_FORMS = frozenset({"const", "size", "add", "sub", "mul", "floordiv"})
_CURRENT = ContextVar["Recording | None"]("recording", default=None)


@dataclass(frozen=True, eq=False)
class Value:
    step: Step
    typed: Any  # what the elaborator makes of the step: a node of array IR, or a Struct of them

    @property
    def dtype(self) -> Scalar:
        if not isinstance(self.typed, Node):
            raise GraphError(f"numbers are needed here, not {values.describe(self.typed)}")
        return self.typed.dtype

    @property
    def ndim(self) -> int:
        return len(values.shape_of(self.typed))

    @property
    def shape(self) -> tuple[Size, ...]:
        sizes = enumerate(values.shape_of(self.typed))
        return tuple(_plain_size(n) if _is_spelt(n) else op("{}.shape[{}]", self, axis) for axis, n in sizes)


Size = int | Value


class Recording:
    def __init__(self, name: str, **data: Any) -> None:
        self.writer = GraphWriter(name, **data)
        self.float = F32  # of values that the code gives no float type: `f64` only beside an `f64` input
        self.place: Place = ()
        self.frame: FramePath = ()
        self.inputs: dict[str, Value] = {}
        self.sizes: dict[str, Node] = {}
        self.example_sizes: Mapping[str, int] = {}
        self.seed_name, self.random_streams = "seed", 0
        self._places: dict[Step, Place] = {}
        self.b = Builder()
        self._visitor = Visitor(self.b, Inputs(self.b, (), set()), {}, 0)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def input(self, name: str, type: str, **keys: Any) -> Value:
        def named(size: str) -> Node:
            if (given := self.inputs.get(size)) and not given.ndim and given.dtype.is_integer:
                return widened(self.b, given.typed)
            return self.sizes.setdefault(size, self.b.size(size))

        if name not in self.inputs:
            try:
                typed = build_value(self.b, parse_type(type), named, lambda *field: self.b.input(name, *field))
            except Refusal as refusal:
                raise GraphError(refusal.message) from None
            self.inputs[name] = Value(self.writer.input(name, type, **{"order": len(self.inputs), **keys}), typed)
            if any(leaf.dtype is F64 for leaf in values.leaves(typed)):
                self.float = F64
        return self.inputs[name]

    def typed(self, text: str, operands: Sequence[Any]) -> Any:
        """What the elaborator makes of an expression. Raises GraphError."""
        found = {value.step: value.typed for value in _values_in(operands)}
        read: list[Step] = []
        pieces = text.format(*(spelt(_steps(operand), read) for operand in operands)).split("\0")
        text = "".join(f"_{piece}_" if at % 2 else piece for at, piece in enumerate(pieces))
        return self.elaborated(text, {f"_{at}_": found[step] for at, step in enumerate(read)})

    def elaborated(self, text: str, bindings: Mapping[str, Any]) -> Any:
        linker = _linked(text, tuple(bindings))
        term = linker.root.terms["step"]
        assert term is not None
        visitor = self._visitor
        visitor.standard, visitor.visits_left = linker.standard, BASE_VISITS
        ctx = visitor.root_context(term)
        result = run(visitor.visit(term, LexicalScope(bindings), ctx))
        for trace in upstream([ctx.trace], FAILED):
            for note in trace.notes:
                if isinstance(note, Refusal) and note.severity is Severity.ERROR:
                    raise GraphError(". ".join(filter(None, [note.message, note.mend])))
        return result

    def made(self, step: Step, typed: Any) -> Value:
        self._places.setdefault(step, self.place)
        return Value(step, typed)

    def graph(
        self, results: Mapping[str, Value], changed: Mapping[str, Value], conditions: Sequence[str] = ()
    ) -> Graph:
        """`changed` has the inputs that the code writes to. Sizes that fail one of `conditions` stop the run."""
        if not results and not changed:
            raise GraphError("the code returns no array, and changes none")
        if shared := results.keys() & changed.keys():
            raise GraphError(f"the code changes the input '{min(shared)}', and also returns that name. Rename one.")
        name_steps(self._places, (value.step for value in (results or changed).values()))
        for name, value in changed.items():
            value.step.hint = value.step.hint or f"new_{self.inputs[name].step.hint}"
        for order, (name, value) in enumerate({**results, **changed}.items()):
            step = value.step
            if conditions and not order:
                test = " and ".join(f"({each})" for each in conditions)
                stop = self.writer.node(
                    "Trap",
                    {},
                    {"body": f"the code was imported for sizes with {' and '.join(conditions)}"},
                    hint="stop",
                )
                step = self.writer.formula(f"{{}} if {test} else {{}}", step, stop, name="checked")
            self.writer.output(name, step, order=order)
        graph = self.writer.graph()
        elaborate(graph).checked()
        return graph


@lru_cache(1024)
def _linked(text: str, names: tuple[str, ...]) -> Linker:
    function = GraphNode("function", "Lambda", {"params": list(names)}, {"body": "step"})
    return Linker(Graph([GraphNode("step", "Formula", {"text": text}), function]))


def _values_in(operand: Any) -> Iterator[Value]:
    if isinstance(operand, Value):
        yield operand
    elif isinstance(operand, list | tuple):
        for item in operand:
            yield from _values_in(item)


def _steps(operand: Any) -> Any:
    if isinstance(operand, list | tuple):
        return (list if isinstance(operand, list) else tuple)(map(_steps, operand))
    if isinstance(operand, Value):
        return operand.step
    if operand is None or type(operand) in (bool, int, float, str):
        return operand
    raise GraphError(f"a graph cannot hold a {type(operand).__name__}")


def is_recording() -> bool:
    return _CURRENT.get() is not None


def recording() -> Recording:
    if (current := _CURRENT.get()) is None:
        raise GraphError("a symbolic array is used outside the ikun.trace that made it")
    return current


def op(text: str, *operands: Any, hint: str | None = None, dtype: Scalar | None = None) -> Value:
    """The value of an expression, with `str.format`'s holes for the operands. `dtype` casts it if need be."""
    current = recording()
    typed = current.typed(text, operands)
    if isinstance(typed, values.Literal | values.Untyped):
        dtype = dtype or typed.default
    if dtype and not (isinstance(typed, Node) and typed.dtype is dtype):
        text = f"{dtype}({text})"
        typed = current.typed(text, operands)
    step = current.writer.formula(text, *_steps(operands), hint=hint, frame=current.frame)
    return current.made(step, typed)


def written(text: str, ports: Mapping[str, Any]) -> Value:
    """The value of a Formula as the user wrote it, which keeps a node of its own. Its free names may be sizes."""
    current = recording()
    bound = current.sizes | {name: current.typed("{}", [operand]) for name, operand in ports.items()}
    typed, wired = current.elaborated(text, bound), {name: _steps(operand) for name, operand in ports.items()}
    value = current.made(current.writer.node("Formula", {"text": text}, wired, frame=current.frame), typed)
    return op("{}", value) if isinstance(typed, values.Literal | values.Untyped) else value


def node(kind: str, like: Value | None, data: Mapping[str, Any] | None = None, **inputs: Any) -> Value:
    """A node that no Formula can write. It has the type of `like`."""
    current = recording()
    step = current.writer.node(kind, data, {port: _steps(on) for port, on in inputs.items()}, frame=current.frame)
    return current.made(step, like and like.typed)


def _is_spelt(size: Node) -> bool:
    """Whether a Formula can spell it with the sizes' names."""
    parts = list(walk([size]))
    has_names = all(Names().fresh(part.attr) == part.attr for part in parts if part.op == "size")
    return (
        size.dtype is I64 and has_names and {part.op for part in parts} <= _SIZE_FORMS and values.size_text(size) != "?"
    )


def _plain_size(size: Node, text: str = "") -> Size:
    if size.op == "const":
        return int(size.attr)
    return Value(recording().writer.formula(text or values.size_text(size), frame=None), size)


def size(text: str, *operands: Any) -> Size:
    """Integer arithmetic on sizes: a number if it is one, and in its plainest spelling."""
    current = recording()
    typed = current.typed(text, operands)
    if isinstance(typed, values.Literal):
        return int(typed.value)
    value = op(text, *operands)
    if not (_is_spelt(typed) and _is_spelt(plain := normal(current.b, typed))):
        return value
    # `(h - 2) * (w - 2)` is plainer than its normal form, and `n` than `n * 4 // 4`.
    spellings = [values.size_text(plain)]
    if all(source.text and not source.operands for source in value.step.operands):
        spellings.append(value.step.filled(lambda source: source.filled(str)))
    return _plain_size(plain, min(spellings, key=len))


def example_size(size: Size) -> int | None:
    """The size in the examples that the code was given, if it follows from theirs."""

    def number(part: Node) -> int:
        if part.op in ("const", "size"):
            return int(part.attr if part.op == "const" else known[part.attr])
        return int(OPERATIONS[part.op].meaning(*map(number, part.args)))

    known = recording().example_sizes
    if isinstance(size, int) or not _is_spelt(size.typed):
        return size if isinstance(size, int) else None
    return number(size.typed) if all(p.attr in known for p in walk([size.typed]) if p.op == "size") else None


def same_size(first: Size, second: Size) -> bool:
    return first.typed is second.typed if isinstance(first, Value) and isinstance(second, Value) else first == second


def output_names(result: object) -> dict[str, Any]:
    """`out`, or `out_0`, `out_1`..., or a dict's keys. The parts of what is nested have their places appended."""

    def parts(name: str, value: object) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from parts(str(key) if value is result and isinstance(value, Mapping) else f"{name}_{key}", item)
        elif value is not None:
            yield name, value

    named = list(parts("out", result))
    if len(dict(named)) < len(named):
        raise GraphError("two of the results would have one name. Return a dict of arrays.")
    return dict(named)
