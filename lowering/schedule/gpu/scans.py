"""Scans and filters: in tiles that blocks pass their totals along, or by a group of threads for each row."""

from collections.abc import Sequence
from functools import partial

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import within
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.kernel.ir import INDEX, SMALL, Region, Value
from ikun.lowering.plan import Zero
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.scans import Scan, folded_scan, scan_of
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.reduction_layouts import lanes_for
from ikun.lowering.schedule.gpu.scan_tile import WARPS, Tile, vectors_of
from ikun.lowering.schedule.gpu.threads import THREADS
from ikun.lowering.schedule.host.ranking import choose
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.scalars import U32

_PENDING, _OWN_TOTAL, _RUNNING_TOTAL = range(3)


def whole_scan(job: Job, scan: Scan) -> None:
    by_one_warp = job.host.one_launch and not job.host.target.blocks_cooperate and not scan.keep
    choose(job, [_in_groups(job, Domain(job, 0), scan) if by_one_warp else _in_tiles(job, scan)])


def row_scans(nest: Nest) -> list[Candidate] | str:
    """`out[i, j] = f(scan(x[i])[j])`, or folds of that along `j`, which take the scan as it is made."""
    job, host, loops = nest.job, nest.host, nest.loops
    rank = loops[0].rank
    if not nest.has_one_shape or any(each.rank != rank for each in loops) or rank < len(nest.shape) - 1:
        return "it does not scan along its rows"
    domain = Domain(job, rank)
    scan = folded_scan(domain) if rank == len(nest.shape) else scan_of(host, domain.elements)
    if not scan or (not scan.folds and any(len(each.outermost) > 1 for each in loops)):
        return "it does not just read one scan along each row, element by element"
    each = cost.cost_of(within(host.placement, [scan.node]), scan.node.args[0]).time
    splits = cost.splits(
        host.target, domain.count, WARP, host.size(scan.var.extent), cost.shortest_share(host.target, each * WARPS)
    )
    # A warp for each of a few long rows would leave the device idle.
    is_few = 0 if host.one_launch else h.call("lt", 1, splits)
    groups = _in_groups(job, domain, scan := scan._replace(rows=domain))
    if scan.folds:
        groups.when = h.call("not", is_few)
        return [groups]
    return [_in_tiles(job, scan, is_few), groups]


def _in_tiles(job: Job, scan: Scan, when: h.Expr = 1) -> Candidate:
    host, (width, chunks) = job.host, vectors_of(job, scan, by_group=False)
    splits = (Level.VECTOR, width), (Level.THREAD_X, WARP), (Level.REGISTER, chunks), (Level.THREAD_X, WARPS)
    row = Axis.of("row", scan.tile_count(1), rest=Level.BLOCK_X)
    layout = Layout((row, Axis.of("column", host.size(scan.var.extent), *splits, rest=Level.BLOCK_X)))
    is_single = host.target.blocks_cooperate
    how = "looks back at earlier blocks for its start" if is_single else "two earlier launches find where each starts"
    says = f"a block scans {THREADS * width * chunks} elements in registers, and {how}"
    work = once_through(job, [scan.node], 2 if is_single else 3, 1 if is_single else 2)
    return Candidate(
        "scan in tiles",
        lambda _: says,
        [layout],
        work,
        partial(_single_pass if is_single else _three_passes, job, scan),
        when,
    )


def _in_groups(job: Job, domain: Domain, scan: Scan) -> Candidate:
    length, (width, chunks) = job.host.size(scan.var.extent), vectors_of(job, scan, by_group=True)
    lanes = h.call("min", lanes_for(length, width), WARP)
    row = Axis.of("row", domain.count, (Level.THREAD_Y, h.call("floordiv", THREADS, lanes)), rest=Level.BLOCK_X)
    column = Axis.of(
        "column", length, (Level.VECTOR, width), (Level.THREAD_X, lanes), (Level.REGISTER, chunks), rest=Level.LOOP
    )

    def says(layout: Layout) -> str:
        folded = ", which goes straight into its folds and is never stored" * bool(scan.folds)
        return f"{layout.block[0]} lanes scan a row by shuffles{folded}"

    work = once_through(job, [scan.node])
    return Candidate(
        "scan by lanes", says, [Layout((row, column))], work, partial(_by_groups, job, domain, scan, lanes)
    )


def _single_pass(job: Job, scan: Scan) -> None:
    host, tile = job.host, Tile(job, scan, "_tiled" if scan.rows else "")
    k, folds, along = tile.k, tile.folds, tile.tiles_along()
    blocks = scan.tile_count(along)
    states = host.scratch("tile_states", U32, h.call("add", blocks, 1))
    host.steps.append(Zero(states))
    flags, ticket = k.pointer(states, write=True), k.shared(U32, 1, "ticket")
    k.comment("Tiles are taken in the order that blocks start, so a block waits only for blocks that are running.")
    with k.when(k.prim("eq", k.place("thread_index"), 0)):
        k.store(ticket, 0, k.make("atomic", U32, flags, k.place("grid_size"), k.const(1, U32), attr="add"))
    k.do("barrier")
    number = k.cast(k.load(ticket, 0), INDEX)
    number.name = "tile"
    own, running = (folds.pointers(folds.scratch(blocks, name), write=True) for name in ("tile_{}", "{}_so_far"))

    def publish(pointers: Values, values: Values, state: int) -> None:
        with k.when(k.prim("eq", tile.lane, 0)):
            folds.store(pointers, number, values)
            k.do("fence")
            k.do("atomic_store", flags, number, k.const(state, U32))

    with tile.in_row(number, along) as (row, place):
        start, block = tile.read_block(place)
        carried = folds.shared(1, "{}_carried")
        with tile.code.when(k.prim("eq", tile.warp, 0)):
            before = folds.variables(folds.start(), "{}_before_tile")
            with tile.code.when(k.prim("gt", place, 0)):
                publish(own, block, _OWN_TOTAL)
                _look_back(tile, number, flags, own, running, before)
            publish(running, folds.combine(folds.load(before), block, in_order=True), _RUNNING_TOTAL)
            with k.when(k.prim("eq", tile.lane, 0)):
                folds.store(carried, 0, folds.load(before))
        k.do("barrier")
        tile.write_block(place, start, folds.load(carried, 0), row)
    k.launch(
        f"Computes {job.targets} in one pass: each block scans a tile, and looks back for the rest.",
        tile.shapes(blocks),
    )


def _look_back(tile: Tile, number: Value, flags: Value, own: Values, running: Values, before: Values) -> None:
    """Sets the variables `before` to the fold of all earlier tiles. A first tile only ever has a running total."""
    k, folds = tile.k, tile.folds
    k.comment("Add up the tiles before this one, 32 at a time, back to the nearest that knows its running total.")
    end = k.variable(number, "window_end")
    with k.inside(Region()) as more:
        more.yields = [k.prim("gt", k.load(end), 0)]
    with k.inside(Region()) as window, tile.code.scope():
        other = k.add(k.prim("sub", k.load(end), WARP), tile.lane, name="other_tile")
        state, total = k.variable(k.const(_PENDING, U32), "state"), folds.variables(name="seen_{}")
        with k.when(k.prim("ge", other, 0)):
            with k.inside(Region()) as waiting:
                waiting.yields = [k.prim("eq", k.load(state), k.const(_PENDING, U32))]
            with k.inside(Region()) as poll:
                k.store(state, None, k.make("atomic_load", U32, flags, other))
            k.repeat(waiting, poll)
            k.do("fence")
            is_running = k.prim("eq", k.load(state), k.const(_RUNNING_TOTAL, U32))
            with k.when(is_running, otherwise=lambda: folds.store(total, None, folds.load_fresh(own, other))):
                folds.store(total, None, folds.load_fresh(running, other))
        complete = k.make("ballot", U32, k.prim("eq", k.load(state), k.const(_RUNNING_TOTAL, U32)), name="complete")
        with k.doubling("step", WARP) as step:
            later = folds.shuffle("shuffle_down", folds.load(total), step)
            with tile.code.when(k.prim("lt", k.add(tile.lane, step), WARP)):
                folds.accumulate(total, later)
        beyond = k.prim("gt", k.prim("shr", complete, k.cast(tile.lane, U32)), k.const(1, U32))
        nearest = k.cast(k.prim("popcount", k.make("ballot", U32, beyond)), SMALL)
        nearest.name = "nearest"
        window_total = folds.shuffle("shuffle", folds.load(total), nearest)
        tile.code.either(
            k.prim("lt", k.load(end), number),
            lambda: folds.store(before, None, folds.combine(window_total, folds.load(before), in_order=True)),
            lambda: folds.store(before, None, window_total),
        )
        found = k.prim("ne", complete, k.const(0, U32))
        k.store(end, None, k.prim("select", found, k.const(0, INDEX), k.prim("sub", k.load(end), WARP)))
    k.repeat(more, window)


def _three_passes(job: Job, scan: Scan) -> None:
    """For targets on which a block cannot wait for another."""
    tile = Tile(job, scan, "_totals", writes=False)
    k, folds, along = tile.k, tile.folds, tile.tiles_along()
    blocks = scan.tile_count(along)
    totals = folds.scratch(blocks, "tile_{}")
    with tile.in_row(k.cast(k.place("block_index"), INDEX), along) as (_, place):
        _, block = tile.read_block(place)
    with k.when(k.prim("eq", k.place("thread_index"), 0)):
        folds.store(folds.pointers(totals, write=True), k.place("block_index"), block)
    k.launch(f"The first step to {job.targets}: each block folds a tile.", tile.shapes(blocks))

    offsets = _offsets(job, scan, totals, along)
    tile = Tile(job, scan, "_tiled" if scan.rows else "")
    number = tile.k.cast(tile.k.place("block_index"), INDEX)
    with tile.in_row(number, along) as (row, place):
        start, _ = tile.read_block(place)
        tile.write_block(place, start, tile.folds.load(tile.folds.pointers(offsets), number), row)
    tile.k.launch(f"Computes {job.targets}: each block scans a tile from its offset.", tile.shapes(blocks))


def _offsets(job: Job, scan: Scan, totals: Sequence[str], along: h.Expr) -> list[str]:
    """Buffers with the fold of all that comes before each tile."""
    k = KernelWriter(job, "_offsets")
    folds = Folds(ThreadCodegen(k, [scan.node]), [scan.node], scan.var, by_position=True)
    offsets = folds.scratch(scan.tile_count(along), "{}_offsets")
    lane, count = k.place("thread_index"), k.info(along, hint="tiles")
    row = k.cast(k.place("block_index"), INDEX) if scan.rows else k.const(0)
    with folds.code.scope({scan.rows.var: row} if scan.rows else {}):
        carry = folds.variables(folds.start(), "{}_carry")
        with k.loop("start", 0, count, WARP) as start:
            inside, own = k.prim("lt", k.add(start, lane), count, name="inside"), folds.variables(name="own_{}")
            at = k.add(k.mul(row, count), start, lane, name="tile")
            with k.when(inside):
                folds.store(own, None, folds.load(folds.pointers(totals), at))
            folds.scan_warp(own, lane)
            earlier = folds.shuffle("shuffle_up", folds.load(own), 1)
            before = folds.variables(folds.load(carry), "{}_before")
            with folds.code.when(k.prim("gt", lane, 0)):
                folds.accumulate(before, earlier)
            with k.when(inside):
                folds.store(folds.pointers(offsets, write=True), at, folds.load(before))
            folds.accumulate(carry, folds.shuffle("shuffle", folds.load(own), WARP - 1))
    comment = "A warp turns each tile's total into the fold of the tiles before it."
    k.launch(comment, [LaunchConfig([scan.tile_count(1)], [WARP], WARP)])
    return offsets


def _by_groups(job: Job, domain: Domain, scan: Scan, lanes: h.Expr) -> None:
    """Up to a warp of threads for each row, which carry the total from one run of it to the next."""
    host, tile = job.host, Tile(job, scan._replace(rows=domain), by_group=True)
    k, code, folds, rows = tile.k, tile.code, tile.folds, tile.code.index(domain.var.extent)
    block = k.mul(k.cast(k.place("block_index"), INDEX), k.place("block_size", 1))
    slot = k.add(block, k.place("thread_index", 1), name="slot")
    k.comment("Threads past the last row repeat it, since a shuffle needs the whole warp.")
    live, row = k.prim("lt", slot, rows, name="live"), k.prim("min", slot, k.prim("sub", rows, 1), name="row")
    with code.scope({domain.var: row}):
        carry = folds.variables(folds.start(), "{}_carry")
        run = k.mul(tile.lanes, tile.length // WARP)
        with k.loop("start", 0, k.cast(tile.count, INDEX), run) as start, code.scope():
            tile.read(start)
            tile.write(start, carry, row, live)
        if scan.folds:
            tile.outer.store(tile.results, None, tile.outer.across_lanes(tile.results, tile.lane, tile.lanes))
            with code.when(k.prim("and", live, k.prim("eq", tile.lane, 0))):
                tile.outer.define(tile.outer.load(tile.results))
                code.write_all(job.writes, domain.elements, row)
    lanes = host.let("lanes", lanes)
    height = host.let("rows_per_block", h.call("floordiv", THREADS, lanes))
    comment = f"Computes {job.targets}: the threads along x scan a row."
    k.launch(comment, tile.shapes(h.ceil_div(domain.count, height), [lanes, height]))
