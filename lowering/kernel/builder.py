"""Writes kernel IR in the order that it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ikun.lowering.kernel.ir import INDEX, SMALL, Op, Pointer, Region, Value
from ikun.lowering.kernel.outline import closed, is_worth_a_function
from ikun.lowering.plan import Record
from ikun.model.ir.node import COMPARISONS
from ikun.model.ir.scalars import BOOL, I64, Number, Scalar

Operand = Value | int
"""A plain number is a SMALL constant."""

Unroll = int | str | None


def scalar_of(value: Value) -> Scalar:
    assert isinstance(value.type, Scalar)
    return value.type


def element_of(pointer: Value, field: str | None = None) -> Scalar:
    assert isinstance(pointer.type, Pointer)
    element = pointer.type.element
    return dict(element.fields)[field or ""] if isinstance(element, Record) else element


class KernelBuilder:
    def __init__(self) -> None:
        self.body = self.region = Region()
        self.origins: frozenset[str] = frozenset()
        self.open_regions = [self.body]
        self._start = 0
        self._once: dict[Any, Value] = {}
        self._makers: dict[Value, Op] = {}
        self._numbers: dict[Value, Number] = {}

    def do(self, op: str, *operands: Operand, attr: Any = None) -> None:
        self.region.ops.append(Op(op, self._values(operands), (), attr, (), self.origins))

    def make(self, op: str, type: Scalar | Pointer, *operands: Operand, attr: Any = None, name: str = "") -> Value:
        result = Value(type, name)
        self._makers[result] = Op(op, self._values(operands), (result,), attr, (), self.origins)
        self.region.ops.append(self._makers[result])
        return result

    def credit(self, value: Value) -> Value:
        """Notes that the op that made `value` also does the work now at hand."""
        if value in self._makers:
            self._makers[value].origins |= self.origins
        return value

    @contextmanager
    def also_for(self, origins: frozenset[str]) -> Iterator[None]:
        outer, self.origins = self.origins, self.origins | origins
        yield
        self.origins = outer

    def once(self, op: str, type: Scalar, attr: Any, name: str = "") -> Value:
        """A value with no operands, made at the top of the kernel."""
        key = (op, type, repr(attr))
        if key not in self._once:
            self._once[key] = Value(type, name)
            self.body.ops.insert(self._start, Op(op, (), (self._once[key],), attr, (), self.origins))
            self._start += 1
        return self._once[key]

    def const(self, number: Number, type: Scalar = SMALL) -> Value:
        number = float(number) if type.is_float else bool(number) if type is BOOL else int(number)
        value = self.once("const", type, number)
        self._numbers[value] = number
        return value

    def number(self, operand: Operand) -> Number | None:
        """What `operand` is, if it is a literal."""
        return operand if isinstance(operand, int) else self._numbers.get(operand)

    def constant(self, name: str) -> Value:
        return self.once("constant", SMALL, name, name)

    def place(self, op: str, axis: int = 0) -> Value:
        """`thread_index`, `block_index`, `block_size` or `grid_size`."""
        return self.once(op, SMALL, axis)

    def prim(self, op: str, *operands: Operand, name: str = "", attr: Any = None) -> Value:
        values = self._values(operands)
        types = [scalar_of(value) for value in values]
        if I64 in types:  # a size that comes from data meets an offset
            values = tuple(self.cast(value, I64) if value.type in (INDEX, SMALL) else value for value in values)
            types = [scalar_of(value) for value in values]
        type = BOOL if op in COMPARISONS or op == "isnan" else INDEX if INDEX in types else types[-1]
        return self.make(op, type, *values, attr=attr, name=name)

    def add(self, *terms: Operand, name: str = "") -> Value:
        return self._chain("add", 0, terms, name)

    def mul(self, *factors: Operand, name: str = "") -> Value:
        return self.const(0) if 0 in map(self.number, factors) else self._chain("mul", 1, factors, name)

    def ceil_div(self, dividend: Operand, divisor: Operand, name: str = "") -> Value:
        return self.prim("quotient", self.prim("sub", self.add(dividend, divisor), 1), divisor, name=name)

    def cast(self, value: Value, type: Scalar) -> Value:
        if value.type is type:
            return value
        number = self.number(value)
        if isinstance(number, int) and type.is_integer and type.lowest <= number <= type.highest:
            return self.const(number, type)
        return self.make("cast", type, value)

    def variable(self, initial: Value, name: str) -> Value:
        return self.make("variable", Pointer(scalar_of(initial), "local"), initial, name=name)

    def local(self, element: Scalar | Record, count: Operand, name: str) -> Value:
        return self.make("local", Pointer(element, "local"), count, name=name)

    def shared(self, element: Scalar | Record, count: int, name: str) -> Value:
        return self.make("shared", Pointer(element, "shared"), attr=count, name=name)

    def load(self, pointer: Value, offset: Operand | None = None, field: str | None = None, name: str = "") -> Value:
        """The element, in the type that it is worked on in."""
        element = element_of(pointer, field)
        loaded = self.make("load", element, pointer, *([] if offset is None else [offset]), attr=field)
        value = self.cast(loaded, element.working)
        value.name = name
        return value

    def store(self, pointer: Value, offset: Operand | None, value: Value, field: str | None = None) -> None:
        stored = self.cast(value, element_of(pointer, field))
        self.do("store", pointer, *([] if offset is None else [offset]), stored, attr=field)

    def comment(self, text: str) -> None:
        self.do("comment", attr=text)

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        outer, origins, self.region = self.region, self.origins, region
        self.open_regions.append(region)
        yield region
        self.open_regions.pop()
        self.region, self.origins = outer, origins

    def branch(self, cond: Value, then: Region, otherwise: Region, names: Sequence[str] = ()) -> list[Value]:
        results = [Value(value.type, name) for value, name in zip(then.yields, [*names, *[""] * len(then.yields)])]
        self.region.ops.append(Op("if", (cond,), tuple(results), None, (then, otherwise), self.origins))
        return results

    def call(
        self, name: str, args: Sequence[Value], names: Sequence[str], build: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """What `build` makes of `args`: as a function if it is long and plain arithmetic, and otherwise in place.

        `names` are those of the parameters. The results take the first of them.
        """
        body = Region([Value(arg.type, hint) for arg, hint in zip(args, names, strict=True)])
        with self.inside(body):
            body.yields = build(list(body.arguments))
        if not is_worth_a_function(body):
            bindings = (Op("copy", (arg,), (own,)) for arg, own in zip(args, body.arguments))
            self.region.ops += [*bindings, *body.ops]
            for own in body.arguments:
                own.name = ""
            return body.yields
        body, captured = closed(body, self._numbers)
        results = [Value(value.type, hint) for value, hint in zip(body.yields, names)]
        self.region.ops.append(Op("call", (*args, *captured), tuple(results), name, (body,), self.origins))
        return results

    @contextmanager
    def when(self, cond: Value | None, otherwise: Callable[[], object] = lambda: None) -> Iterator[None]:
        """The ops of the block run if `cond` holds, or always if there is none. `otherwise` writes the other arm.

        The branch is added last, so that what either arm declares in an enclosing region comes before it.
        """
        if cond is None:
            yield
            return
        with self.inside(Region()) as then:
            yield
        with self.inside(Region()) as other:
            otherwise()
        self.branch(cond, then, other)

    @contextmanager
    def until_past(self, counter: Value, cond: Value) -> Iterator[None]:
        """As `when`, for a `cond` that also fails in every later round of the loop of `counter`, once it has."""
        with self.when(cond):
            yield
        self.region.ops[-1].attr = counter.name or None

    def leave_if(self, cond: Value) -> None:
        with self.when(cond):
            self.do("return")

    @contextmanager
    def loop(
        self, name: str, start: Operand, stop: Operand, step: Operand = 1, unroll: Unroll = None
    ) -> Iterator[Value]:
        bounds = self._values((start, stop, step))
        wide = next(type for type in (I64, INDEX, SMALL) if any(value.type is type for value in bounds))
        if wide is I64:
            bounds = tuple(self.cast(value, wide) for value in bounds)
        with self._counted("for", Value(wide, name), bounds, unroll) as counter:
            yield counter

    @contextmanager
    def doubling(self, name: str, stop: Operand, unroll: Unroll = "full") -> Iterator[Value]:
        """1, 2, 4... below `stop`."""
        with self._counted("doubling", Value(SMALL, name), self._values((1, stop)), unroll) as counter:
            yield counter

    def repeat(self, test: Region, body: Region, unroll: Unroll = None) -> None:
        self.region.ops.append(Op("while", (), (), unroll, (test, body), self.origins))

    @contextmanager
    def _counted(self, op: str, counter: Value, bounds: tuple[Value, ...], unroll: Unroll) -> Iterator[Value]:
        with self.inside(Region([counter])) as body:
            yield counter
        self.region.ops.append(Op(op, bounds, (), unroll, (body,), self.origins))

    def _values(self, operands: Sequence[Operand]) -> tuple[Value, ...]:
        return tuple(self.const(operand) if isinstance(operand, int) else operand for operand in operands)

    def _chain(self, op: str, neutral: int, operands: Sequence[Operand], name: str) -> Value:
        first, *rest = self._values([each for each in operands if self.number(each) != neutral] or [neutral])
        for operand in rest:
            first = self.prim(op, first, operand)
        if rest:
            first.name = name
        return first
