"""Evaluates a value while compiling, for Meta and ComptimeContext."""

from ikun.model.elaborate.visitor import Visitor
from ikun.model.errors import RunError
from ikun.model.ir.node import Node, Table, walk
from ikun.model.language.build_context import BuildContext, Refusal
from ikun.model.language.values import Leaf, Literal, Untyped, Value, map_leaves, scalar_of
from ikun.model.operators.elements import map_elements
from ikun.model.operators.literals import typed

MAX_TABLE = 1 << 20  # elements
MAX_WORK = 300_000_000  # in the evaluator's units, for the whole graph: about a second


def evaluated(visitor: Visitor, ctx: BuildContext, value: Value, ok: Node) -> Value:
    """`value` as constants and tables, once `ok` has passed."""
    if ok is not ctx.b.true:
        _constant(visitor, ctx, ok)

    def known(leaf: Value) -> Value:
        if not isinstance(leaf, Leaf) or isinstance(leaf, Literal):
            return leaf
        node = _constant(visitor, ctx, typed(ctx, leaf, scalar_of(leaf)))
        if isinstance(leaf, Node):
            return node
        return Untyped(leaf.default, node.shape, (leaf,), lambda _, nodes: _constant(visitor, ctx, nodes[0]))

    return map_leaves(value, known)


def _constant(visitor: Visitor, ctx: BuildContext, node: Node) -> Node:
    if node.op in ("const", "table"):
        return node
    # Imported here, since compiling a graph with no Meta needs no NumPy.
    import numpy as np

    from ikun.model.evaluate import Evaluator, OutOfBudget, UncheckedAccess
    from ikun.model.ir.primitives import store

    mend = "Move that part out of the Meta."
    for part in sorted(walk([node]), key=lambda part: part.op != "input"):
        if part.op in ("input", "size"):
            what = f"the size '{part.attr}'" if part.op == "size" else f"the input '{part.attr[0]}'"
            raise Refusal(f"it is evaluated while compiling, but needs {what}", mend)
        if part.op == "foreign":
            raise Refusal("a CrossLangCall cannot be evaluated while compiling", mend)
    if node.free:
        raise Refusal("it is evaluated while compiling, but needs a value that changes in a loop or a Map", mend)
    evaluator = Evaluator([node], {}, budget=MAX_WORK - visitor.compile_time_work)
    try:
        array = evaluator.array(node)
    except RunError as error:
        raise Refusal(f"evaluating it while compiling stopped: {error}") from None
    except UncheckedAccess:  # the check is with the call that bound the parameter
        raise Refusal("evaluating it while compiling stopped: an argument is out of range") from None
    except OutOfBudget:
        raise Refusal("evaluating it while compiling goes past the limit of work (the budget)", mend) from None
    finally:
        visitor.compile_time_work += evaluator.work
    if array.size > MAX_TABLE:
        raise Refusal(
            f"the table has {array.size:,} elements, more than the limit of {MAX_TABLE:,}", "Make it an input."
        )
    with np.errstate(over="ignore"):
        b, scalar, stored = ctx.b, node.dtype, store(array, node.dtype)
    if scalar.is_half and stored.astype(array.dtype).tobytes() != array.tobytes():  # a Meta must not round
        scalar, stored = scalar.working, array
    if node.shape:
        known = b.table(Table(stored.shape, stored.tobytes()), scalar)
    else:
        known = b.const(float(stored) if scalar.is_float else int(stored), scalar)
    return known if scalar is node.dtype else map_elements(b, known, lambda element: b.unrounded(element, node.dtype))
