"""Stores the operands of matrix units that are too costly to compute again for each tile, in their narrow types."""

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import is_long_fold
from ikun.lowering.analysis.narrow_values import Factor, is_matrix_product, narrowed
from ikun.lowering.analysis.placement import Placement
from ikun.lowering.array.rewrite import Renamer, replace
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.node import MATHS, Mark, Node, subscripts, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.program import Program

_STORED = Rule(
    "store matrix operand",
    "An operand of matrix units that takes a fold or slow maths is stored rounded, and not computed for every tile.",
)
_SLOW = (MATHS - {"floor", "ceil", "round"}) | {"pow"}
_WIDEST_STRIDE = 4  # of a window


class _Storer(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log, self._placement, self._canonical = log, Placement(), Renamer(program.builder)
        self._made: set[Node] = set()
        choices = (node for node in walk(program.roots) if node.op == "if" and node.args[0].free)
        arms = [arm for node in choices if "trap" not in (node.args[1].op, node.args[2].op) for arm in node.args[1:]]
        self._in_arms = set(walk(arms, lambda node: bool(node.free)))  # computed only for some of their variables

    def leaves(self, node: Node) -> bool:
        return not self._costly(node)

    def finish(self, old: Node, new: Node) -> Node:
        for factor in self._costly(new) if self._costly(old) else ():
            self.b.origins = factor.value.origins
            term = replace(self.b, new.args[2:], {factor.value: self._stored(factor)})
            self._log.fired(_STORED, factor.value.origins, factor.value)
            new = self.b.remake(new, [*new.args[:2], *term])
        return new

    def _costly(self, fold: Node) -> list[Factor]:
        terms = narrowed(self._log.target, self._placement.ranges, fold.args[2:]) if is_matrix_product(fold) else None
        factors = [factor for term in terms or () for factor in (term.left, term.right)]
        is_sure = fold not in self._in_arms or self._placement.safe(fold)
        return [factor for factor in factors if is_sure and self._is_costly(factor.value)]

    def _is_costly(self, value: Node) -> bool:
        if any(var.op != "var" or var.extent.free for var in value.free):
            return False
        nodes = list(walk([value], lambda node: bool(node.free)))
        work = (node for node in nodes if node.free == value.free)
        return any(node.op in _SLOW or is_long_fold(node) for node in work) and not any(map(is_window, nodes))

    def _stored(self, factor: Factor) -> Node:
        b, value = self.b, factor.value
        while (
            value.op == "cast"
            and value.dtype.is_float
            and (value.attr or value.dtype.bytes > value.args[0].dtype.bytes)
        ):
            value = value.args[0]
        is_narrow = value.dtype is factor.dtype and value.op == "cast"
        *batch, last = sorted(value.free, key=lambda var: var.level)
        orders, rounded = (
            ([*batch, last], [*batch[:-1], last, *batch[-1:]]),
            value if is_narrow else b.cast(value, factor.dtype),
        )
        arrays = {self._canonical(b.tabulate(order, rounded)): order for order in orders}
        array = next(filter(self._made.__contains__, arrays), next(iter(arrays)))  # its transpose serves as well
        self._made.add(array)
        variables = arrays[array]
        array.label = array.label or value.label or "operand"
        element = b.index(b.mark(Mark("stored", min(value.origins, default="")), array), *variables)
        return element if element.dtype is factor.value.dtype else b.cast(element, factor.value.dtype)


def is_window(load: Node) -> bool:
    """Whether two variables move one index of `load` by little, so that a stored copy would repeat its elements."""
    forms = map(Polynomial.of, subscripts(load)[1] if is_element(load) else ())
    steps = ([n for atoms, n in form.terms.items() if len(atoms) == 1 and atoms[0].free] for form in forms)
    return any(sum(abs(step) <= _WIDEST_STRIDE for step in each) > 1 for each in steps)


def store_operands(program: Program, log: Log) -> Program:
    has_folds = any(root.depth for root in program.roots)
    return _Storer(program, log).program(program) if log.target.gpu and has_folds else program
