"""Rules for the mode with real floats: what divides, takes roots or normalises, and so is never exact."""

from tests.conformance.generator.arrays import unless_empty
from tests.conformance.generator.core import formula, real_rule
from tests.conformance.generator.patterns import PATTERNS
from tests.conformance.generator.terms import SMALL, Type


@real_rule(12, lambda type: type.is_float)
def smooth(g, type, depth, scope):
    sources = ["exp(-abs(a))", "tanh(a)", "sigmoid(a)", "erf(a)", "log1p(abs(a))", "sqrt(abs(a))", "gelu(a)", "silu(a)"]
    sources += ["rsqrt(a * a + 1)", "a / (abs(b) + 1)", "sin(tanh(a) * 3)", "logaddexp(a, b)", "a * b + a", "a * 0.1"]
    source, a = g.pick(sources), g.value(type, depth, scope)
    others = {"b": g.minor(type, depth, scope)} if "b)" in source or "b +" in source else {}
    return formula(source, type, max(a.bound, SMALL), a=a, **others)


@real_rule(4, lambda type: type.is_float and type.shape)
def normalised(g, type, depth, scope):
    a, axis = g.value(type, depth * g.chance(0.5), scope), g.pick([-1, -1, 0])
    along = f"{axis}, keepdims=True"
    sources = [f"(a - mean(a, {along})) * rsqrt(var(a, {along}) + 0.01)", f"a * rsqrt(mean(a * a, {along}) + 0.01)"]
    sources += [f"e = exp(a - amax(a, {along}))\ne / sum(e, {along})"]
    if axis == -1:
        sources += [
            "softmax(a)",
            "a - logsumexp(a)[..., None]",
            "layer_norm(a, 1.5, 0.1, 1e-5)",
            "rms_norm(a, 2, 1e-5)",
        ]
    size = type.shape[axis]
    return None if size.literal == 0 else unless_empty(g, size, formula(g.pick(sources), type, 150, a=a), scope)


@real_rule(4, lambda type: type.is_float and len(type.shape) < 3)
def statistic(g, type, depth, scope):
    size, axis = g.size(-1, scope), g.pick([0, -1])
    shape = (size, *type.shape) if axis == 0 else (*type.shape, size)
    a = g.value(Type(type.element, shape), depth, scope)
    sources = [f"mean(a, {axis})", f"var(a, {axis})", f"a.std({axis})", f"sqrt(sum(a * a, {axis}))"]
    term = formula(g.pick(sources + ["logsumexp(a)"] * (axis == -1)), type, a.bound**2, a=a)
    return None if size.literal == 0 else unless_empty(g, size, term, scope)


@real_rule(1, lambda type: type.is_float and len(type.shape) > 1)
def attention(g, type, depth, scope):
    (*batch, queries, width), keys, features = type.shape, g.size(-1, scope), g.size(-1, scope)
    shapes = {"q": (queries, features), "k": (keys, features), "v": (keys, width)}
    ports = {name: g.minor(Type(type.element, (*batch, *shape)), 0, scope) for name, shape in shapes.items()}
    scores = g.pick(["s", "where(arange(s.shape[-2])[:, None] >= arange(s.shape[-1]), s, -inf)"])
    weights = g.pick([f"softmax({scores})", f"{type.element}(softmax({scores}))"])
    term = formula(f"s = q @ k.mT * 0.125\n{weights} @ v", type, **ports)
    return None if keys.literal == 0 else unless_empty(g, keys, term, scope)


PATTERNS += [normalised, attention]
