"""Rules for the operators that work element by element."""

import math

from tests.conformance.generator.core import formula, rule
from tests.conformance.generator.terms import EXACT, SMALL, Term, Type
from tests.model.graphs import node, op, text, when


def operand(g, type, depth, scope, most=math.inf):
    """What broadcasts to `type`: a literal, or a term that lacks some axes."""
    if g.chance(0.25):
        return Term(g.number(type.element), Type(type.element))
    if len(type.shape) > 1 and g.chance(0.25):
        rest = g.minor(Type(type.element, type.shape[:-1]), depth, scope, most)
        return formula("expand(a, -1)", None, rest.bound, a=rest)
    return g.minor(Type(type.element, type.shape[g.pick([0, 0, 0, 1, 3]) :]), depth, scope, most)


def binary(g, name, type, bound, first, second):
    pair = (second, first) if g.chance(0.4) else (first, second)
    return Term(op(name, *(term.draft for term in pair)), type, bound)


@rule(10, lambda type: type.is_number)
def arithmetic(g, type, depth, scope):
    name = g.pick(["add", "sub", "mul", "add", "min", "max"])
    exact = EXACT.get(type.element, math.inf)
    most = {"add": exact / 2, "sub": exact / 2, "mul": exact**0.5}.get(name, math.inf)
    a, b = g.value(type, depth, scope, most), operand(g, type, depth, scope, most)
    bound = {"min": max, "max": max, "mul": math.prod}.get(name, sum)([a.bound, b.bound])
    return binary(g, name, type, bound, a, b)


@rule(2, lambda type: type.is_number)
def unary(g, type, depth, scope):
    a, b = g.value(type, depth, scope, 15), operand(g, type, depth, scope, 15)
    source = g.pick(["-a", "abs(a)", "a ** 2", "fma(a, b, a)", "clamp(a, min(b, 1), 5)", "a - a", "a * 0", "a * 1 + 0"])
    return formula(source, type, 240, a=a, **({"b": b} if "b," in source else {}))


@rule(2, lambda type: type.is_integer)
def bits(g, type, depth, scope):
    a = g.value(type, depth, scope)
    if g.chance(0.3):
        other = "ui"[type.element[0] == "u"] + type.element[1:]
        sources = ["~a", "popcount(a)", f'bitcast(bitcast(a, "{other}") >> 1, "{type.element}")', "a ** (a & 3)"]
        return formula(g.pick(sources), type, a=a)
    name = g.pick(["bit_and", "bit_or", "bit_xor", "shl", "shr", "mulhi"])
    return binary(g, name, type, SMALL, a, operand(g, type, depth, scope))


@rule(2, lambda type: type.is_integer)
def division(g, type, depth, scope):
    a, name = g.value(type, depth, scope), g.pick(["floordiv", "mod", "div"])
    if g.chance(0.6):
        return Term(op(name, a.draft, g.number(type.element) or 5), type)
    return Term(op(name, a.draft, text(g.pick(["b | 1", "max(b, 1)"]), b=g.minor(type, depth, scope).draft)), type)


@rule(2, lambda type: type.element in ("f32", "f64"))
def maths(g, type, depth, scope):
    """An inexact result is scaled and rounded to a whole number, far from where a few ulp would show."""
    a = g.value(type, depth, scope, SMALL)
    if g.chance(0.3):
        source = g.pick(["a // b", "a % b", "floor(a / b)", "round(a / b)", "ceil(a / b)"])
        by = formula("abs(b) + 1", type, b=g.minor(type, depth, scope, SMALL))
        return formula(source, type, SMALL + 1, a=a, b=by)
    call = g.pick(["exp", "tanh", "sigmoid", "erf", "sin", "cos", "sqrt", "rsqrt", "log", "exp2", "expm1", "log1p"])
    return formula(f"floor({call}({'abs(a) + 1' if call[0] in 'lr' else 'a'} / 4) * 7.3 + 0.37)", type, 70, a=a)


@rule(14, lambda type: type.element == "bool")
def comparison(g, type, depth, scope):
    compared = type.of(g.pick([scalar for scalar in g.scalars if scalar != "bool"]))
    a = g.value(compared, depth, scope)
    if compared.is_float and g.chance(0.1):
        return formula("isnan(a)", type, a=a)
    name = g.pick(["lt", "le", "gt", "ge", "eq", "ne"])
    return binary(g, name, type, SMALL, a, operand(g, compared, depth, scope))


@rule(4, lambda type: type.element == "bool")
def logic(g, type, depth, scope):
    source = g.pick(["a & b", "a | b", "a ^ b", "a and b", "a or not b", "a == b"])
    return formula(source, type, a=g.value(type, depth, scope), b=g.minor(type, depth, scope))


@rule(3, lambda type: type.is_plain)
def cast(g, type, depth, scope):
    source = type.of(g.pick([*g.scalars, "i64"]))
    return None if source == type else g.converted(g.value(source, depth, scope), type.element)


@rule(2, lambda type: type.is_plain and type.shape)
def select(g, type, depth, scope):
    cond, then = g.value(type.of("bool"), min(depth, 1) or 1, scope), g.value(type, depth, scope)
    otherwise = operand(g, type, depth, scope)
    return Term(when(cond.draft, then.draft, otherwise.draft), type, max(then.bound, otherwise.bound))


@rule(1, lambda type: type.is_integer and not type.shape)
def length(g, type, depth, scope):
    return formula(f"{type.element}(len(a))", type, a=g.value(g.some_array(depth, scope), depth, scope))


@rule(0.5, lambda type: type.is_number)
def table(g, type, depth, scope):
    entries = node("Meta", text(f"{type.element}(iota(8) * iota(8) % 9)"))
    return formula("entries[i & 7]", type, entries=entries, i=g.value(type.of(g.integer()), depth, scope))


_INDEX_SUMS = ["a + b", "a - b", "a - b - 1", "a * b", "min(a, b)", "max(a, b)", "a // max(b, 1)", "a % max(b, 1)"]
_INDEX_SUMS += ["a if a < b else b - 1", "a if a != b else 0", "a & b", "(a + b) // 2", "abs(a - b)", "div(a - b, 3)"]
_INDEX_STEPS = ["a + 1", "a - 1", "2 * a", "a // 2", "a % 4", "-a", "a >> 1", "i64(i8(a))", "i64(u32(a))", "a ^ 1"]


def index_arithmetic(g, indices, depth=2):
    """An i64 that is made of loop indices and their sizes, which is what range analysis reasons about."""
    if not depth or g.chance(0.2):
        index = g.pick(indices)
        return g.pick([index.draft, index.draft, op("i64", index.below.draft)])
    if g.chance(0.4):
        return text(g.pick(_INDEX_STEPS), a=index_arithmetic(g, indices, depth - 1))
    return text(g.pick(_INDEX_SUMS), **{port: index_arithmetic(g, indices, depth - 1) for port in "ab"})


@rule(8, lambda type: type.is_plain and not type.shape)
def of_indices(g, type, depth, scope):
    indices = [term for term in scope.bound if term.below]
    if not indices:
        return None
    a, b = (index_arithmetic(g, indices, g.pick([1, 2, 3])) for _ in range(2))
    if type.element == "bool" or g.chance(0.3):
        return g.converted(Term(op(g.pick(["lt", "le", "eq", "ne"]), a, b), Type("bool")), type.element)
    array = g.minor(type.rows(g.pick(indices).below), depth, scope)
    return formula("get_or(x, 3, i)", type, max(array.bound, 3), x=array, i=a)
