"""Makes a term of a given type, by trying rules at random."""

import math
from itertools import count
from typing import NamedTuple

from tests.conformance.generator.terms import EXACT, INTEGERS, SMALL, UNSIGNED, Scope, Size, Struct, Term, Type
from tests.model.graphs import Draft, fn, node, op, sym, text, under

LONGEST = {"n": 20011, "m": 1056, "k": 132}
RULES, REAL_RULES = [], []


def rule(weight, fits=lambda type: True):
    """Registers `make(generator, type, depth, scope)`, which gives a Term, or None if it has none to give."""

    def register(make):
        RULES.append((weight, fits, make))
        return make

    return register


def real_rule(weight, fits):
    """A rule whose result is not a whole number."""

    def register(make):
        REAL_RULES.append(make)
        return rule(weight, fits)(make)

    return register


def formula(source, type, bound=SMALL, /, **ports):
    """A term written as text, on ports that are terms, sizes, drafts or literals."""
    return Term(text(source, **{name: getattr(port, "draft", port) for name, port in ports.items()}), type, bound)


class Made(NamedTuple):
    """A term that a rule made. `simplest` could stand in its place, and so could one of its type inside it."""

    term: Term
    scope: Scope
    simplest: Draft


class Generator:
    def __init__(self, random, is_real=False):
        """With `is_real`, floats need not stay whole numbers."""
        self.random, self.serial, self.is_real = random, count(), is_real
        self.inputs: dict[str, Term] = {}
        self.symbols: list[Draft] = []
        self.anchors: dict[Draft, Draft] = {}  # for each size's name, an input that binds it
        self.made: list[Made] = []
        self.hazards: dict[Draft, Draft] = {}  # what may stop the run, and the same with a stand-in for the failure
        self.named: dict[str, Size] = {}
        self.literals: dict[int, Size] = {}
        self.may_stop = self.chance(0.2) and not is_real
        others = [*INTEGERS, "f16", "bf16", "f32", "f32", "f32", "i32", "i32", "bool", *["f64"] * self.chance(0.3)]
        self.scalars = [self.pick(["i32", "f32"]), *(self.pick(others) for _ in range(self.pick([0, 1, 2, 3])))]
        if is_real:
            self.scalars[0] = self.pick(["f32", "f32", "f16", "bf16"])
            self.scalars += self.scalars[:1] * 2
        self.names = self.pick(["n", "nm", "nm", "nm", "nmk"])
        # Each graph leans on a few rules, which then meet each other far more often than if all were even.
        self.weights = [weight * self.pick([1, 1, 0.2, 0.2, 4]) for weight, _, _ in RULES]

    def pick(self, options):
        return options[self.random.randrange(len(options))]

    def chance(self, share):
        return self.random.randrange(100) >= 100 * (1 - share)

    def weighted(self, options, weights):
        point = self.random.randrange(1000) / 1000 * sum(weights)
        for option, weight in zip(options, weights):
            if (point := point - weight) < 0:
                return option
        return options[-1]

    def name(self, stem):
        return f"{stem}{next(self.serial)}"

    def scalar(self):
        return self.pick(self.scalars)

    def integer(self):
        return self.pick(["i64", "i32", *(scalar for scalar in self.scalars if scalar in INTEGERS)])

    def element(self):
        if self.chance(0.12):
            return Struct(tuple(self.scalar() for _ in range(self.pick([2, 2, 3]))), self.chance(0.5))
        return self.scalar()

    def number(self, scalar):
        if scalar == "bool":
            return self.chance(0.5)
        value = self.pick([1, 0, 2, 3, 4, 7, 8, *(() if scalar in UNSIGNED else (-1, -2, -5))])
        return value * (0.3 if self.is_real else 1.0) if scalar in EXACT else value

    def literal_size(self, length):
        return self.literals.setdefault(length, Size(length, length, str(length)))

    def named_size(self, name):
        if name not in self.named:
            size = self.named[name] = Size(sym(name), LONGEST[name], name)
            self.input(Type(self.scalar(), (size,)))
            self.anchors[size.draft] = self.symbols[-1]
        return self.named[name]

    def input(self, type, ownership=None):
        name = self.name("x")
        self.symbols.append(draft := sym(name, str(type)))
        if not type.is_plain and type.shape and self.chance(0.3):
            draft = node("SoALayout", draft)
        self.inputs[name] = Term(under("Ownership", draft, ownership=ownership) if ownership else draft, type)
        return self.inputs[name]

    def constant(self, type):
        scalars = [type.element] if type.is_plain else type.element.fields
        parts = [f"{scalar}({self.number(scalar)})" for scalar in scalars]
        draft = text(parts[0] if type.is_plain else type.element.join(parts))
        for size in reversed(type.shape):
            draft = op("full", size.draft, draft)
        return Term(draft, type)

    def leaf(self, type, scope):
        """A term with next to no work in it. Parameters come first: a function that ignores them tests little."""
        for term in reversed(scope.bound):
            if term.type == type and self.chance(0.6):
                return term
            if term.type.shape == type.shape and type.is_plain and self.chance(0.4):
                return self.converted(term, type.element)
        known = [term for term in (*scope.terms, *self.inputs.values()) if term.type == type]
        if known and self.chance(0.7):
            return self.pick(known)
        if type.is_declarable and self.chance(0.95 if type.shape else 0.4):
            return self.input(type)
        if type.shape and type.shape[0].make:
            return type.shape[0].make(type.row, 0, scope)
        if type.shape and self.chance(0.8):
            index = self.parameter(Type("i64"), below=type.shape[0])
            row = self.leaf(type.row, scope.inner(index))
            return Term(op("tabulate", self.function([index], row), type.shape[0].draft), type, row.bound)
        return self.constant(type)

    def converted(self, term, scalar):
        """The term, or one of its fields, cast."""
        if not term.type.is_plain:
            term = self.member(term, self.random.randrange(len(term.type.element.fields)))
        source, type = term.type, term.type.of(scalar)
        if source == type:
            return term
        bound = term.bound if source.is_float else 1 if source.element == "bool" else math.inf
        return formula(f"{scalar}(a)", type, bound * 1.01 if bound > EXACT["bf16"] else bound, a=term)

    def member(self, term, place):
        struct, type = term.type.element, term.type.of(term.type.element.fields[place])
        if not type.shape:
            return formula(struct.part("a", place), type, term.bound, a=term)
        if len(type.shape) == 1 and not struct.is_record and self.chance(0.5):
            return formula(f"unzip(a)[{place}]", type, term.bound, a=term)
        return self.mapped(term, lambda row: self.member(row, place))

    def mapped(self, array, change):
        row = self.parameter(array.type.row, array.bound)
        body = change(row)
        draft = node("Map", self.function([row], body), array.draft)
        return Term(draft, body.type.rows(array.type.shape[0]), body.bound)

    def parameter(self, type, bound=SMALL, below=None):
        return Term(sym(self.name("v")), type, bound, below)

    def function(self, parameters, body):
        return fn(" ".join(each.draft.data["name"] for each in parameters), getattr(body, "draft", body))

    def tamed(self, term, most):
        """The term, with its floats brought down to `most` if they could be larger."""
        type = term.type
        if term.bound <= (max(most, 1e9) if self.is_real and most > 1 else most) or not any(
            s in EXACT for s in ([type.element] if type.is_plain else type.element.fields)
        ):
            return term
        if type.is_plain:
            limit = min(int(most), SMALL)
            return formula(self.pick([f"clamp(a, -{limit}, {limit})", self.wrapped("a", limit)]), type, limit, a=term)
        if type.shape:
            return self.mapped(term, lambda row: self.tamed(row, most))
        parts = [self.tamed(self.member(term, place), most) for place in range(len(type.element.fields))]
        return self.joined(type.element, parts, most)

    def wrapped(self, source, limit=7):
        """Keeps a float small. Rounds of `%` on real floats are chaotic, and no bound holds on what is made of them."""
        return f"{limit} * sin(({source}) / {limit})" if self.is_real else f"({source}) % {limit}"

    def joined(self, struct, parts, bound):
        return formula(struct.join("abc"[: len(parts)]), Type(struct), bound, **dict(zip("abc", parts)))

    def value(self, type, depth, scope, most=math.inf):
        """A term of that type. It cannot stop the run, unless it has one of `hazards` in it."""
        fitting = [(make, weight) for (_, fits, make), weight in zip(RULES, self.weights) if fits(type)]
        fitting = [pair for pair in fitting if self.is_real or pair[0] not in REAL_RULES]
        for _ in range(4 if depth > 0 else 0):
            if term := self.weighted(*zip(*fitting))(self, type, depth - 1, scope):
                assert term.type == type
                if term not in scope.terms and term not in self.inputs.values():
                    simplest = self.leaf(type, scope) if type.is_declarable else self.constant(type)
                    fallback = self.tamed(simplest, term.bound) if term.bound >= 1 else simplest
                    self.made.append(Made(term, scope, fallback.draft))
                    scope.terms.append(term)
                return self.tamed(term, most)
        return self.tamed(self.leaf(type, scope), most)

    def minor(self, type, depth, scope, most=math.inf):
        """As `value`, for an operand that is mostly simple, so that graphs can be deep and yet small."""
        return self.value(type, self.pick([0, 0, min(depth, 1), depth]), scope, most)

    def size(self, depth, scope):
        seen = [size for term in scope.bound for size in term.type.shape] + scope.sizes
        if seen and self.chance(0.45):
            return self.pick(seen)
        if self.chance(0.2):
            return self.literal_size(self.pick([2, 3, 1, 4, 4, 8, 5, 16, 32, 33, 0, 128]))
        if depth >= 0 and self.chance(0.25):
            scope.sizes.append(self.pick(SIZE_RULES)(self, depth, scope))
            return scope.sizes[-1]
        return self.named_size(self.pick(self.names))

    def some_array(self, depth, scope, inner=None, element=None):
        """An array of any length; with `inner`, its rows have that shape."""

        def fits(type):
            return type.shape and inner in (None, type.shape[1:]) and element in (None, type.element)

        shapes = [term.type for term in scope.bound if fits(term.type)]
        if shapes and self.chance(0.6):
            return self.pick(shapes)
        if inner is None:
            inner = tuple(self.size(-1, scope) for _ in range(self.pick([0, 0, 0, 1])))
        return Type(element or self.element(), (self.size(depth, scope), *inner))


SIZE_RULES = []
"""Each is `make(generator, depth, scope)`, and gives a Size that is computed."""
