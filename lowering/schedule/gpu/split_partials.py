"""For folds of each element that several blocks share: the blocks' parts, and the launch that finishes them."""

from collections.abc import Sequence

from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.maps import THREADS
from ikun.lowering.schedule.gpu.whole_reduction import share
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_PARTS_FOR_EACH_LANE = 8


class Partials:
    """`splits` blocks along y each fold a part. With only one, that block finishes the elements itself."""

    def __init__(
        self, folds: Folds, domain: Domain, splits: h.Expr, always: bool = False, nodes: Sequence[Node] = ()
    ) -> None:
        """With `always`, even a single part goes through the second launch.

        `nodes` stand for the folds in the elements of `domain`, if their own do not.
        """
        self._nodes = nodes or folds.nodes
        self._folds, self._domain, self._splits = folds, domain, splits
        self._is_split = 1 if always else h.call("lt", 1, splits)
        count = h.call("select", self._is_split, h.product(splits, domain.count), 0)
        self._buffers = folds.scratch(count, "partial_{}")

    def store(self, element: Value, values: Values, part: Value | None = None) -> None:
        folds, k = self._folds, self._folds.k
        at = k.add(k.mul(part or k.place("block_index", 1), folds.code.index(self._domain.var.extent)), element)
        folds.store(folds.pointers(self._buffers, write=True), at, values)

    def finish(self) -> None:
        """Plans the second launch, once the first is planned."""
        self._folds.k.host.either(self._is_split, self._fold_parts, lambda: None)

    def _fold_parts(self) -> None:
        job, domain = self._domain.job, self._domain
        k = KernelWriter(job, "_finish")
        code = ThreadCodegen(k, domain.elements)
        folds, count = Folds(code, self._nodes), code.index(domain.var.extent)
        lane, lanes = k.place("thread_index"), k.place("block_size")
        block = k.mul(k.cast(k.place("block_index"), INDEX), k.place("block_size", 1))
        element = k.add(block, k.place("thread_index", 1), name="i")
        live, total = k.prim("lt", element, count, name="live"), folds.variables()
        with (
            code.when(live),
            share(k, "part", k.info(self._splits), lane, lanes, in_order=not folds.commutative) as part,
        ):
            values = folds.load(folds.pointers(self._buffers), k.add(k.mul(part, count), element))
            folds.accumulate(total, values, in_order=False)
        folds.across_block(total, lane, lanes)
        with code.when(k.prim("and", live, k.prim("eq", lane, 0))), code.scope({domain.var: element}):
            folds.define(folds.load(total))
            code.write_all(job.writes, domain.elements, element)
        k.note_filled(job.writes)
        wanted = h.call("ceil_pow2", h.ceil_div(self._splits, _PARTS_FOR_EACH_LANE))
        width = job.host.let("lanes", h.call("min", wanted, THREADS))
        height = h.call("select", h.call("lt", WARP, width), 1, h.call("floordiv", THREADS, width))
        shape = LaunchConfig([h.ceil_div(domain.count, height)], [width, height], THREADS)
        k.launch(f"Computes {job.targets} from the parts, when blocks have split the fold.", [shape])
