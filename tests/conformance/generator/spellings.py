"""Rules for NumPy's spellings and the operators that came with them: products, windows, sorts and narrow floats."""

from tests.conformance.generator.arrays import unless_empty
from tests.conformance.generator.core import formula, rule
from tests.conformance.generator.patterns import pattern
from tests.conformance.generator.terms import EXACT, FP8, SMALL, Term, Type
from tests.model.graphs import text, when


def _is_plain_array(type):
    return type.is_plain and bool(type.shape)


def _provided(g, condition, term, scope, **sizes):
    """`term` where the sizes meet that condition, and something else where it would stop the run."""
    otherwise = g.leaf(term.type, scope)
    holds = text(condition, **{name: size.draft for name, size in sizes.items()})
    return Term(when(holds, term.draft, otherwise.draft), term.type, max(term.bound, otherwise.bound))


def _sum_of(source, type, terms, bound, /, **ports):
    """A sum of that many terms, cast to `type`. None if it might not be exact."""
    if type.is_float and terms * bound > EXACT["f32"]:
        return None
    return formula(f"{type.element}({source})", type, terms * bound * 1.01 + 1, **ports)


def _factors(g, type, shapes, depth, scope):
    """The operands of a product of that type: as they are, or in a format that matrix units take."""
    formats = ["", "", "", "tf32", "f16", "bf16", *FP8] if type.is_float else ["", "", "i8"]
    narrow, operands = g.pick(formats), []
    for shape in shapes:
        own = Type(narrow if narrow not in ("", "tf32") else type.element, tuple(shape))
        if own.is_declarable and narrow != "tf32" and g.chance(0.6):
            operands.append(g.input(own))
            continue
        term = g.minor(own.of(type.element), depth, scope, SMALL)
        # An infinity would saturate to a number whose products are not exact.
        operand = "f32(a)" if narrow == "tf32" else "clamp(a, -9, 9)" if narrow in FP8 else "a"
        operands.append(formula(f"{narrow}({operand})", own, a=term))
    return operands


@pattern(1, 2, 3)
def matmul(g, type, depth, scope):
    k, (*batch, last) = g.size(-1, scope), type.shape
    if not batch:
        source, shapes = g.pick(
            [("a @ b", [(last, k), (k,)]), ("a @ b", [(k,), (k, last)]), ("a.T.dot(b)", [(k, last), (k,)])]
        )
    else:
        shared = batch[:-1] * g.chance(0.5)
        source, shapes = g.pick(
            [
                ("a @ b", [(*batch, k), (*shared, k, last)]),
                ("a @ b.mT", [(*batch, k), (*shared, last, k)]),
                ("np.matmul(a.swapaxes(-1, -2), b)", [(*batch[:-1], k, batch[-1]), (*shared, k, last)]),
            ]
        )
    a, b = _factors(g, type, shapes, depth, scope)
    return _sum_of(source, type, k.most, 100, a=a, b=b)


@pattern(0, 1, 2, 3)
def einsum(g, type, depth, scope):
    summed = [g.size(-1, scope) for _ in range(g.pick([1, 1, 2]))]
    sizes = dict(zip("ijl", type.shape)) | dict(zip("pq", summed))
    sides = {letter: g.pick(["a", "b", "ab"] if letter in "ijl" else ["ab", "ab", "a"]) for letter in sizes}
    terms = ["".join(sorted((x for x in sizes if side in sides[x]), key=lambda _: g.pick(range(4)))) for side in "ab"]
    if max(map(len, terms)) > 3:
        return None
    a, b = _factors(g, type, [[sizes[letter] for letter in term] for term in terms], depth, scope)
    count = summed[0].most * (summed[1].most if summed[1:] else 1)
    return _sum_of(f'einsum("{",".join(terms)}->{"ijl"[: len(type.shape)]}", a, b)', type, count, 100, a=a, b=b)


@pattern(2, 3)
def convolution(g, type, depth, scope):
    axes = g.pick([1, len(type.shape) - 1])
    (*batch, results), lengths = type.shape[:-axes], type.shape[-axes:]
    width, dilation, name = g.pick([1, 3, 3, 5]), g.pick([1, 1, 2]), g.pick(["conv", "conv", "conv_transpose"])
    channels, taps, options = g.literal_size(g.pick([1, 3, 4, 8])), [g.literal_size(width)] * axes, ""
    pair = (results, channels) if name == "conv" else (channels, results)
    if results.text in ("n", "m", "k") and g.chance(0.3):
        channels, pair, options = results, (results, g.literal_size(1)), f", groups={results.text}"
    x, w = _factors(g, type, [(*batch, channels, *lengths), (*pair, *taps)], depth, scope)
    padding = g.pick(["'same'"] * (name == "conv") + [width // 2 * dilation])
    source = f"{name}(x, w, padding={padding}, dilation={dilation}{options})"
    term = _sum_of(source, type, 8 * width**axes, 100, x=x, w=w)
    return _provided(g, "c > 0", term, scope, c=results) if options else term


@rule(1, lambda type: type.is_number and len(type.shape) in (1, 2))
def strided_window(g, type, depth, scope):
    """The result has a size of its own, so that axis is summed."""
    length, stride = g.size(-1, scope), g.pick([2, 2, 3])
    if length.literal is not None and length.literal < 3:
        return None
    calls = [f"max_pool(x, (3,), {stride}, {g.pick([0, 1])}, ceil_mode={g.chance(0.3)})"]
    calls += [f"avg_pool(x, (2,), {stride}) * 2"] * type.is_float
    shape, ports = (*type.shape, length), {}
    if g.chance(0.5):
        name, three = g.pick(["conv", "conv_transpose"]), g.literal_size(3)
        pair = (type.shape[-1], three)[:: 1 if name == "conv" else -1]
        shape, ports["w"] = (
            (*type.shape[:-1], three, length),
            g.minor(Type(type.element, (*pair, three)), 0, scope, SMALL),
        )
        calls = [f"{name}(x, w, {stride}, {g.pick([0, 1])})"]
    x = g.value(Type(type.element, shape), depth, scope, SMALL)
    term = _sum_of(f"sum({g.pick(calls)}, -1)", type, length.most, 729, x=x, **ports)
    return term and _provided(g, "n >= 3", term, scope, n=length)


@rule(1, lambda type: type.is_number and type.shape)
def pool(g, type, depth, scope):
    a, size = g.value(type, depth, scope), (3,) * g.pick([1, min(len(type.shape), 2)])
    return formula(f"max_pool(a, {size}, stride=1, padding=1)", type, a.bound, a=a)


@rule(2.5, _is_plain_array)
def ordered(g, type, depth, scope):
    a, axis = g.value(type, depth, scope), g.pick([-1, -1, g.random.randrange(len(type.shape))])
    if g.chance(0.5):
        return formula(g.pick([f"sort(a, {axis})", f"flip(np.sort(a, axis={axis}), {axis})"]), type, a.bound, a=a)
    keys = g.minor(type.of(g.scalar()), depth, scope)
    if g.chance(0.4):
        return g.converted(formula(f"argsort(a, {axis})", type.of("i64"), a=a), type.element)
    return formula(f"take_along_axis(a, keys.argsort({axis}), {axis})", type, a.bound, a=a, keys=keys)


@rule(2, lambda type: type.is_number and len(type.shape) < 3)
def top_k(g, type, depth, scope):
    length, is_kept = g.size(-1, scope), bool(type.shape) and g.chance(0.6)
    k = type.shape[-1] if is_kept else g.literal_size(g.pick([1, 2, 5, 8, 32, 33, 64, 100]))
    if length.literal is not None and (k.literal or 0) > length.literal:
        return None
    a = g.value(Type(type.element, (*type.shape[: len(type.shape) - is_kept], length)), depth, scope, SMALL)
    source = g.pick(["top[0]", "top[1] % 8", f"top[0] + {type.element}(top[1] % 8)"])
    source = f"{type.element}({source})"
    source = source if is_kept else g.pick([f"{source}[..., -1]", f"{type.element}(sum({source}, -1))"])
    term = formula(f"top = top_k(a, count)\n{source}", type, 17 * (1 if is_kept else 101), a=a, count=k)
    return _provided(g, "k <= n", term, scope, k=k, n=length)


@rule(2, lambda type: type.is_number and len(type.shape) < 2)
def along_several_axes(g, type, depth, scope):
    first, second, place = g.size(-1, scope), g.size(-1, scope), g.pick([0, 1, 2][: 1 + 2 * len(type.shape)])
    shape = [first, second]
    shape[place:place] = type.shape
    axes = tuple(axis for axis in range(len(shape)) if axis != place or not type.shape)
    a = g.value(Type(type.element, tuple(shape)), depth, scope, SMALL)
    if g.chance(0.5):
        source = g.pick([f"a.sum(axis={axes})", f"np.sum(a, {axes}, keepdims=True).squeeze({axes})"])
        return _sum_of(source, type, first.most * second.most, SMALL, a=a)
    if 0 in (first.literal, second.literal):
        return None
    term = formula(f"a.{g.pick(['max', 'min'])}(axis={axes})", type, a=a)
    return _provided(g, "n > 0 and m > 0", term, scope, n=first, m=second)


@pattern(1, 2, 3)
def keepdims(g, type, depth, scope):
    axes = tuple(sorted({g.random.randrange(len(type.shape)) for _ in range(2)}))
    a, count = g.value(type, depth * g.chance(0.3), scope, SMALL), 1
    for axis in axes:
        count *= type.shape[axis].most
    source = f"sum(a, axis={axes}, keepdims=True)"
    return _sum_of(f"a - {source if type.is_float else f'{type.element}({source})'}", type, count + 1, SMALL, a=a)


@rule(2, lambda type: type.is_number and type.shape)
def rearranged(g, type, depth, scope):
    a, axis = g.value(type, depth, scope, SMALL), g.random.randrange(len(type.shape))
    if g.chance(0.3):
        return _sum_of(f"np.cumsum(a, {axis})", type, type.shape[axis].most, SMALL, a=a)
    widths, cut = [(0, 0)] * (len(type.shape) - 1), g.pick(["2:", ":-2", "1:-1"])
    sources = [f"np.flip(a, {axis})", "a[..., ::-1]", f"np.pad(a, {(*widths, (1, 1))})[..., {cut}]"]
    sources += ["np.where(a > 1, a, np.sign(a))", "np.stack((a, -a), -1).max(-1)", "a.ravel().reshape(a.shape)"]
    sources += [f"np.tril(a, {g.pick([0, 1, -2])})", "np.triu(a)"] * (len(type.shape) > 1)
    return formula(g.pick(sources), type, a=a)


@rule(1.5, lambda type: type.is_plain and len(type.shape) < 3)
def from_the_end(g, type, depth, scope):
    if type.shape and g.chance(0.5):
        size, shape = type.shape[-1], type.shape
        source = g.pick(["concatenate((a[..., -1:], a[..., :-1]), -1)", "maximum(a, a[..., -1:])"])
    else:
        size, axis = g.size(-1, scope), g.random.randrange(len(type.shape) + 1)
        shape, source = (*type.shape[:axis], size, *type.shape[axis:]), f"a[{':, ' * axis}-1]"
    if size.literal == 0:
        return None
    a = g.value(Type(type.element, shape), depth, scope)
    return unless_empty(g, size, formula(source, type, a.bound, a=a), scope)


@rule(1.5, lambda type: type.is_float)
def narrow_float(g, type, depth, scope):
    stored = type.of(g.pick(FP8))
    if stored.is_declarable and g.chance(0.3):
        return formula(f"{type.element}(a)", type, a=g.input(stored))
    a, narrow = g.value(type, depth, scope), g.pick([f"{stored.element}(a)", "tf32(f32(a))"])
    return formula(f"{type.element}({narrow})", type, max(a.bound * 1.25, 57344 * ("f8" in narrow)), a=a)


@rule(0.7, lambda type: type.is_number)
def philox(g, type, depth, scope):
    seed, counter = g.minor(Type(g.integer()), depth, scope), g.value(type.of(g.integer()), depth, scope)
    source = f"{type.element}(philox(seed, counter)[{g.pick(range(4))}] % 9)"
    return formula(source, type, seed=seed, counter=counter)
