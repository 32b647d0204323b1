"""The table of recipes. Each looks at a nest, and gives its candidates or the reason why it has none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ikun.lowering.choice.decision import Candidate
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.rows import Rows
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.thread_codegen import may_not_end
from ikun.lowering.schedule.gpu.coarsened import coarsened
from ikun.lowering.schedule.gpu.column_scans import column_scans
from ikun.lowering.schedule.gpu.maps import elementwise, thread_per_row
from ikun.lowering.schedule.gpu.products.chain_block import folded_product
from ikun.lowering.schedule.gpu.products.matmul import products
from ikun.lowering.schedule.gpu.reduction_layouts import RowLayouts
from ikun.lowering.schedule.gpu.scans import row_scans
from ikun.lowering.schedule.gpu.tiles.records import records
from ikun.lowering.schedule.gpu.tiles.stencil import stencil
from ikun.lowering.schedule.gpu.tiles.transposed import transposed
from ikun.lowering.schedule.host.ranking import choose
from ikun.model.ir.node import Node


class Recipe(NamedTuple):
    name: str
    match: Callable[[Nest], Sequence[Candidate] | str]
    needs: Sequence[Callable[[Nest], str | None]] = ()  # quick tests, each of which may give the reason


def _one_shape(nest: Nest) -> str | None:
    return None if nest.has_one_shape else "its arrays differ in shape"


def _no_scratch(nest: Nest) -> str | None:
    is_array = any(len(each.variables) < len(each.array.shape) for each in nest.loops)
    return "each element needs an array of its own" if is_array or any(each.scratch for each in nest.loops) else None


def _scratch(nest: Nest) -> str | None:
    return None if any(each.scratch for each in nest.loops) else "it has no scan"


def _has_loops(nest: Nest) -> str | None:
    return None if any(each.outermost for each in nest.loops) else "it has no fold"


def _out_of_order(nest: Nest) -> str | None:
    return "every array is read in the order that it is written" if nest.reads_in_order else None


def _shared_rows(nest: Nest) -> str | None:
    if not any(each.has_rows for each in nest.loops):
        return "it has no long fold, and none that several elements share"
    return "a loop in it might not end after a failed check" if may_not_end(nest.host, nest.rows.roots) else None


def _by_rows(nest: Nest) -> Sequence[Candidate] | str:
    layouts = RowLayouts(nest.rows)
    one_pass = RowLayouts(merged).streamed() if (merged := nest.rows.in_one_pass()) else []
    return [
        *layouts.along(),
        *layouts.across(),
        *one_pass,
    ] or "its rows do not fit registers beside their columns' folds"


_TILES = (_one_shape, _no_scratch, _out_of_order)
RECIPES = [
    Recipe("stencil", stencil, _TILES),
    Recipe("tiled product", products, (_one_shape, _no_scratch, _has_loops)),
    Recipe("folded product", folded_product, (*_TILES, _has_loops)),
    Recipe("transpose", transposed, _TILES),
    Recipe("records", records, (_no_scratch, _out_of_order)),
    Recipe("reduction", _by_rows, (_no_scratch, _shared_rows)),
    Recipe("row scan", row_scans, (_scratch,)),
    Recipe("column scan", column_scans, (_scratch,)),
    Recipe("map", lambda nest: [elementwise(nest.job)], (_one_shape, _no_scratch)),
    Recipe("coarsened map", coarsened, (_one_shape, _no_scratch)),
]


def candidates_for(nest: Nest) -> tuple[list[Candidate], dict[str, str]]:
    """With the reasons of the recipes that gave none."""
    candidates, refusals = list[Candidate](), dict[str, str]()
    for name, match, needs in RECIPES:
        found = next(filter(None, (need(nest) for need in needs)), None) or match(nest)
        if isinstance(found, str):
            refusals[name] = found
        else:
            candidates += found
    # Anything can be done by a thread for each row, and that may be the best for loops that run in order.
    is_mapped = nest.rank == len(nest.shape) and any(each.name == "map" for each in candidates)
    if not is_mapped and any(each.outermost or len(each.variables) < len(each.array.shape) for each in nest.loops):
        candidates.append(thread_per_row(nest.job, nest.rank))
    return candidates, refusals


def whole_array(job: Job, folds: Sequence[Node] = ()) -> None:
    """Plans folds of whole arrays, the maps beside them, and what is computed from them."""
    rows = Rows(job, [], folds)
    choose(job, [*RowLayouts((folds and rows.in_one_pass()) or rows).along(), thread_per_row(job, 0)], ordered=True)
