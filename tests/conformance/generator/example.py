"""A generated graph with its trial inputs, as a script that a person can read, and made smaller."""

from collections import Counter
from contextlib import contextmanager

from tests.conformance.generator import arrays, control, loops, reals, scalars, spellings  # noqa: F401  they register their rules
from tests.conformance.generator.check import OPTIONAL, check
from tests.conformance.generator.core import LONGEST, RULES, Generator
from tests.conformance.generator.patterns import PATTERNS
from tests.conformance.generator.terms import FP8, Scope, Type
from tests.model.graphs import Draft, export, graph_of, op

LENGTHS = [
    [0, 1, 2, 3, 4, 5, 8],
    [31, 32, 33, 48, 64],
    [127, 128, 129, 132, 257],
    [1023, 1024, 1025],
    [4097, 8192, 20011],
    [16, 32, 48, 128, 144, 272, 1024],
]


class Example:
    def __init__(self, random, favoured=(), is_real=False):
        """`favoured` names rules to use far more than the others. With `is_real`, floats are not whole numbers."""
        g = self.generator = Generator(random, is_real)
        scope, self.outputs, type = Scope(), [], None
        depth = g.pick([2, 3, 3, 4])
        if is_regular := g.chance(0.45):
            g.weights = [weight * (40 if make in PATTERNS else 1) for weight, (_, _, make) in zip(g.weights, RULES)]
            depth = g.pick([1, 1, 2])
        g.weights = [40 if make.__name__ in favoured else weight for weight, (_, _, make) in zip(g.weights, RULES)]
        g.may_stop |= "hazard" in favoured and not is_real
        for number in range(g.pick([1, 1, 1, 2, 3])):
            name, rank = f"y{number}", g.pick([1, 1, 2, 2, 2, 3, *([2] if is_regular else [0, 0, 1])])
            if type is None or g.chance(0.5):
                type = Type(g.element(), tuple(g.size(1 - axis - 2 * is_regular, scope) for axis in range(rank)))
            if type.shape and type.is_declarable and g.chance(0.15):
                scope.terms += [g.input(type, "Owned")] * 3
                name = list(g.inputs)[-1]
            body = g.pick(scope.terms) if name[0] == "y" and number and scope.terms and g.chance(0.3) else None
            body = body or g.value(type, max(depth - (number > 0), 1), scope)
            is_narrowed = name[0] == "y" and body.type.is_float and g.chance(0.04)
            self.outputs.append(export(name, op(g.pick(FP8), body.draft) if is_narrowed else body.draft))
        # A run costs far less than a build, so there are many: from short axes to long, and some all aligned.
        reaches = [[0, 0, 0, 1], [0, 1, 1, 2, 3], [0, 1, 2, 3, 3, 4], [0], [1, 2], [5], [5, 5, 0, 4]]
        self.trials = [
            ({name: min(g.pick(LENGTHS[g.pick(reach)]), LONGEST[name]) for name in "nmk"}, g.random.randrange(1 << 16))
            for reach in reaches
        ]
        if is_real:  # several blocks along two axes at once, and one axis so long that a reduction is split
            self.trials[3] = ({name: g.pick([132, 257, 272, 384]) for name in "nmk"}, self.trials[3][1])
            self.trials[4] = ({"n": g.pick([65536, 70001, 140000]), "m": g.pick([1, 2, 4]), "k": 2}, self.trials[4][1])
        self.target = g.pick(["cuda", "metal", "cpu"])
        self.skip = sorted({g.pick(OPTIONAL) for _ in range(g.pick([0, 0, 0, 0, 1, 2, 6]))})

    def graph(self):
        return graph_of(*self.outputs, *self.generator.symbols)

    def check(self, **options):
        with replaced(self.generator.hazards):
            twin = self.graph() if self.generator.hazards else None
        options |= {"twin": twin, "skip": self.skip, "target": self.target, "is_real": self.generator.is_real}
        return check(self.graph(), self.trials, **options)

    def shrink(self, still_fails):
        """Drops outputs, and puts simpler terms in the place of others, for as long as `still_fails()`."""
        for output in list(self.outputs):
            before, self.outputs = self.outputs, [other for other in self.outputs if other is not output]
            if not self.outputs or not still_fails():
                self.outputs = before
        made = {each.term.draft: each for each in self.generator.made}
        for draft, (term, scope, simplest) in reversed(made.items()):
            if draft not in reached(self.outputs):
                continue
            inner = (made[other] for other in reached([draft]) if other in made and other is not draft)
            fit = (m.term for m in inner if m.term.type == term.type and scope.is_within(m.scope))
            for other in [simplest, *(each.draft for each in fit if each.bound <= term.bound)][:4]:
                if draft in reached([other]):
                    continue
                with replaced({draft: other}):
                    fails = still_fails()
                if fails:
                    _alias(draft, other)
                    break

    def __str__(self):
        """Python that makes the graph, with the helpers of tests.model.graphs."""
        used = reached(self.outputs)
        roots = [*self.outputs, *(anchor for size, anchor in self.generator.anchors.items() if size in used)]
        order = reached(roots)
        uses = Counter(source for draft in order for source in _sources(draft))
        lines, spelt = [], {}

        def spell(wired):
            if isinstance(wired, list):
                return ", ".join(map(spell, wired))
            return spelt[wired] if isinstance(wired, Draft) else repr(wired)

        for draft in order:
            spelt[draft] = _call(draft, spell)
            if draft.kind == "Symbol" and "type" in draft.data:
                lines.append(f"{draft.data['name']} = {spelt[draft]}")
                spelt[draft] = draft.data["name"]
            elif draft.kind != "Symbol" and (uses[draft] > 1 or len(spelt[draft]) > 100) and "(" in spelt[draft]:
                lines.append(f"t{len(lines)} = {spelt[draft]}")
                spelt[draft] = f"t{len(lines) - 1}"
        return "\n".join([*lines, f"graph = graph_of({', '.join(spelt[root] for root in roots)})"])


def _call(draft, spell):
    data = dict(draft.data)
    if draft.kind == "Formula":
        if data["text"] == "a":
            return spell(draft.ports["a"])
        ports = (f"{port}={spell(wired)}" for port, wired in draft.ports.items())
        return f"text({', '.join([repr(data['text']), *ports])})"
    short = {"Symbol": "sym", "Extension": "op", "Export": "export"}.get(draft.kind)
    first = repr(data.pop("name") if short else draft.kind)
    settings = (f"{name}={value!r}" for name, value in data.items())
    parts = [first, *map(spell, draft.ports.values()), *settings]
    return f"{short or 'node'}({', '.join(filter(None, parts))})"


def _sources(draft):
    wires = (wired if isinstance(wired, list) else [wired] for wired in draft.ports.values())
    return [source for wire in wires for source in wire if isinstance(source, Draft)]


def reached(roots, found=None):
    """Every draft under `roots`, each after its sources."""
    found = {} if found is None else found
    for draft in roots:
        if draft not in found:
            reached(_sources(draft), found)
            found[draft] = None
    return found


def _alias(draft, other):
    draft.kind, draft.data, draft.ports = "Formula", {"text": "a"}, {"a": other}


@contextmanager
def replaced(others):
    before = {draft: dict(vars(draft)) for draft in others}
    for draft, other in others.items():
        _alias(draft, other)
    try:
        yield
    finally:
        for draft, fields in before.items():
            vars(draft).update(fields)
