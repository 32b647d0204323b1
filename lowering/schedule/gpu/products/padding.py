"""Copies of operands with zeros that fill their rows up to multiples of 16 bytes, for odd sizes."""

from collections.abc import Callable, Sequence

from ikun.lowering.analysis.forms import evaluated, within
from ikun.lowering.analysis.narrow_values import Factor
from ikun.lowering.array.matrix_operands import rounded_up, zero_filled
from ikun.lowering.kernel.matrix_units import PLAIN
from ikun.lowering.plan.buffer_use import renamed
from ikun.lowering.schedule.analysis.matrices import Contraction, Matrices
from ikun.lowering.schedule.analysis.nest import is_load
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.codegen.plan_builder import Stored
from ikun.lowering.schedule.gpu.maps import elementwise
from ikun.lowering.schedule.gpu.products.staging import is_stored
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts

_SHORTEST_SIDE = 128  # from here, each element is used often enough to pay for its copy


def _has_whole_rows(load: Node) -> bool:
    row, at = load.args
    return at.op == "var" and at.extent is row.shape[0] and at not in row.free


class Padding:
    """The kernel reads a stand-in for each array, with the pitch of whichever it is given."""

    def __init__(self, matrices: Matrices, contractions: Sequence[Contraction]) -> None:
        self._job, self._host, b = matrices.nest.job, matrices.nest.host, matrices.nest.host.b
        self._stand_ins, self._pitches = dict[Node, Node](), dict[Node, Node]()
        host, size, folds = self._host, contractions[0].element_bytes, {x for c in contractions for x in c.folds}
        if host.target.name != "cuda" or host.one_launch or contractions[0].unit is PLAIN or size == 4:
            return  # single words are copied in the background too
        operands = [factor for each in contractions for factor in each.operands]
        if not all(is_stored(host, factor) and _has_whole_rows(factor.value) for factor in operands):
            return
        arrays = dict.fromkeys(subscripts(factor.value)[0] for factor in operands)
        outside = evaluated(host.placement, matrices.nest.elements, lambda node: node in folds or host.has(node))
        epilogue = within(host.placement, outside.keys() - folds)
        others = [host.where(subscripts(node)[0]) for node in epilogue if is_load(host, node)]
        uses = [*map(host.where, arrays), *others, *(write.target for write in self._job.writes)]
        is_large = b.prim("le", b.const(_SHORTEST_SIDE), b.prim("min", matrices.row.extent, matrices.column.extent))
        for array in arrays if host.placement.ranges.decide(is_large) is not False else ():
            stored, padded = host.where(array), rounded_up(b, array.shape[-1], VECTOR_BYTES // size)
            stand_in = b.state(array.dtype, (*array.shape[:-1], b.prim("select", is_large, padded, array.shape[-1])))
            if uses.count(stored) > 1 or not all(map(host.knows, stand_in.shape)):
                continue
            if h.divides(VECTOR_BYTES // size, host.size(array.shape[-1])) != 1:
                self._stand_ins[array], self._pitches[array], stand_in.shape[-1].label = stand_in, padded, "pitch"
                host.scopes[-1].stored[stand_in] = stored
                host.zero_filled.add(stand_in)

    def applied(self, contraction: Contraction) -> Contraction:
        def read(factor: Factor) -> Factor:
            array, indices = subscripts(factor.value)
            stand_in = self._stand_ins.get(array) if indices else None
            return Factor(self._host.b.index(stand_in, *indices), factor.dtype) if stand_in else factor

        var, folds, lefts, rights, products = contraction
        products = [each._replace(left=read(each.left), right=read(each.right)) for each in products]
        return Contraction(var, folds, list(map(read, lefts)), list(map(read, rights)), products)

    def around(self, launch: Callable[[], None]) -> None:
        """Plans that launch, on the copies if any row needs filling."""
        host = self._host
        launch()
        grown = [h.call("lt", *map(host.size, (old.shape[-1], new.shape[-1]))) for old, new in self._stand_ins.items()]
        if grown:
            step = host.steps.pop()

            def on_copies() -> None:
                copies = dict(map(self._copy, self._stand_ins))
                host.steps.append(renamed(step, copies))

            host.either(h.joined("or", *grown), on_copies, lambda: host.steps.append(step))

    def _copy(self, array: Node) -> tuple[str, str]:
        host, b, buffer = self._host, self._host.b, self._host.where(array).buffer
        variables = list(map(b.var, array.shape))
        padded = zero_filled(b, variables, b.index(array, *variables), self._pitches[array])
        copy = host.allocate(host.declare(f"{buffer}_padded", host.buffers[buffer].element), host.count(padded.shape))
        job = self._job._replace(name=f"{self._job.name}_{copy}", writes=[Write(padded, Stored(copy))], hints={})
        elementwise(job).write()
        return buffer, copy
