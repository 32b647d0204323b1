"""Work down whole columns. A task takes a strip of neighbouring ones, which are the lanes of a vector."""

from collections.abc import Callable

from ikun.lowering.analysis.cost import ACCESS, is_element
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.rows import Loops
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.lanes import Lanes
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.work import tasks_for, times
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_NARROWEST, _WIDEST, _LONGEST = 16, 1024, 256


def by_strips(grid: Grid, along: Node, write: Callable[[Lanes], None]) -> None:
    """Calls `write` for a strip, with every axis bound but `along` and the last."""
    job, host, column = grid.job, grid.host, grid.column
    code, width = Task(job, grid.elements), job.hint("tiled", range(1, _WIDEST + 1)) or _WIDEST // 2
    with grid.each_tile(code, {column: width}, along) as spans:
        write(Lanes(code, spans[column]))
    tasks = tasks_for(host, times(host, grid.shape) * (len(grid.nodes) + 2 * ACCESS))
    comment = f"Computes {job.targets}: each task goes down {width} columns in step."
    code.launch(comment, h.joined("min", tasks, grid.tile_count({column: width}, along), host.count(grid.shape)))


def column_passes(job: Job, axis: int) -> None:
    """Folds down a strip's columns, and then maps them while they are in the cache."""
    grid = Grid(job, len(job.writes[0].node.shape))

    def write(lanes: Lanes) -> None:
        lanes.run_loops(grid.elements)
        with lanes.code.rounds(grid.variables[axis]):
            lanes.each(grid.elements, lambda _, nodes: grid.store(lanes.code, nodes))

    by_strips(grid, grid.variables[axis], write)


def passed_axis(loops: Loops) -> int | None:
    """The axis, other than the last, if each element uses only folds down its own column along that one."""
    variables, body = loops.variables, loops.host.placement.body
    lacking = [at for at in range(len(variables)) if at not in loops.row_axes]
    if len(lacking) != 1 or lacking[0] == len(variables) - 1 or loops.scratch or set(loops.long) != set(loops.folds):
        return None

    def runs_down(fold: Node) -> bool:
        is_across = any(load.args[1] is variables[-1] for load in filter(is_element, body(fold).inside))
        return (
            fold.op == "reduce"
            and fold.args[0].extent is variables[lacking[0]].extent
            and is_across
            and loops.is_sure(fold)
        )

    return lacking[0] if all(map(runs_down, loops.long)) else None


def has_short_columns(nest: Nest, axis: int) -> h.Expr:
    """Whether a strip of columns fills vectors, and stays in the cache."""
    return h.every(
        h.call("le", _NARROWEST, nest.size(nest.column)), h.call("le", nest.size(nest.variables[axis]), _LONGEST)
    )
