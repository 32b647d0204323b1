"""Finds the maps that go over the same rows, and so may share a kernel. Whether they do is for the cost model."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated, inputs_of, within
from ikun.lowering.analysis.narrow_values import is_matrix_product, narrowed
from ikun.lowering.array.fuse import varying
from ikun.lowering.schedule.analysis.domain import Domain, opened
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.rows import Loops, crosses
from ikun.lowering.schedule.analysis.scans import folded_scan
from ikun.lowering.schedule.analysis.transposes import is_transposed
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.unstage import unstaged
from ikun.lowering.schedule.gpu.sorting import sorted_rows
from ikun.lowering.schedule.gpu.tiles.stencil import takes_in_stages
from ikun.lowering.schedule.host.planner import Planner
from ikun.model.ir.node import Node, nest, subscripts, walk

_LONGEST_CHAIN = 8
_LARGEST_JOIN = 40_000  # the nodes of a stencil, times those of one that reads it

Group = dict[Write, Loops]


def siblings(host: PlanBuilder, writes: Sequence[Write]) -> list[Group]:
    """Groups maps of which none needs another."""
    groups: dict[object, Group] = defaultdict(dict)
    for write in writes:
        loops = Loops(host, write.node)
        groups[_form(loops)][write] = loops
    found = list(groups.values())
    for leader in [group for group in found if _first(group).folds] if not host.is_apart else ():
        for other in [group for group in found if leader in found and group is not leader and _joins(leader, group)]:
            found.remove(other)
            leader |= other
    return found


def _first(group: Group) -> Loops:
    return next(iter(group.values()))


def _form(loops: Loops) -> object:
    """Equal for maps that need their threads shared out alike."""
    host, array = loops.host, loops.array
    leading = array.shape[: loops.rank]
    if host.target.gpu and any(node.op == "sort" for node in loops.outermost) and (found := sorted_rows(host, [array])):
        return array.shape, found.indices.index(found.place), found.closed
    if any(node.op in ("prefix", "scan") for node in loops.scratch):
        is_folded = host.target.gpu and loops.folds and loops.rank == len(array.shape)
        return (array.shape, frozenset(inputs_of(host.placement, [array]))) if is_folded else array
    if loops.scratch or len(loops.variables) < len(array.shape):
        return leading, "scratch", frozenset(node.shape for node in loops.scratch if node.op == "mark")
    if not _shares_rows(loops):
        return (leading, loops.rank < len(array.shape)) if loops.leads else (array.shape, loops.row_axes)
    if not loops.long:
        return (array.shape, loops.row_axes) if loops.has_rows and not loops.leads else array.shape
    if products := _narrow_products(host, array):
        return array.shape, products  # each further product would make the tiles of all smaller
    lengths = frozenset(
        fold.args[0].extent for fold in loops.folds if fold in loops.nodes and host.knows(fold.args[0].extent)
    )
    return loops.row_shape, lengths, loops.runs_along


def _shares_rows(loops: Loops) -> bool:
    """Whether other maps gain by sharing these rows. A CPU's task keeps only those that lie along memory."""
    return loops.host.target.gpu or (bool(loops.folds) and not loops.scratch and loops.leads and loops.runs_along)


def _narrow_products(host: PlanBuilder, array: Node) -> frozenset[Node]:
    folds = filter(is_matrix_product, walk([nest(array)[1]], lambda node: bool(node.free)))
    return frozenset(fold for fold in folds if narrowed(host.target, host.placement.ranges, fold.args[2:]))


def _joins(leader: Group, other: Group) -> bool:
    """Whether `other` has plain maps of the leader's rows, or folds down their columns."""
    rows, host = _first(leader), _first(leader).host
    if (
        rows.scratch
        or not _shares_rows(rows)
        or any(host.buffers[write.target.buffer].role == "input" for write in other)
    ):
        return False  # the threads that share a fold would all read what one of them overwrites
    read, own = (inputs_of(host.placement, [write.node for write in group]) for group in (leader, other))
    if any(each.outermost for each in other.values()):
        return bool(read & own) and all(_may_cross(rows, each) for each in other.values())
    is_beside = all(
        _is_beside(rows, read, write.node) for write in other if read & inputs_of(host.placement, [write.node])
    )
    return (_first(other).array.shape == rows.row_shape and rows.leads) or (bool(read & own) and is_beside)


def _is_beside(rows: Loops, read: set[Node], array: Node) -> bool:
    """Whether a pass over `rows`, which read the arrays `read`, can write the plain map `array` and save a read."""
    host = rows.host
    shares = not read.isdisjoint(inputs_of(host.placement, [array]))
    return shares and bool(rows.axes_beside(array.shape)) and not is_transposed(host, array)


def _may_cross(rows: Loops, columns: Loops) -> bool:
    return rows.host.target.gpu and not rows.host.one_launch and crosses(rows, columns)


def chained(
    planner: Planner,
    stored: Sequence[Node],
    later: Iterable[Node],
    users: Mapping[Node, set[Node]],
    roots: Collection[Node],
) -> dict[Node, Node | None]:
    """The maps `stored`, and those in `later` that read them only in their own rows, each as it is then computed.

    None stands for a map that nothing else reads, and that so need not be stored.
    """
    host, chain = planner.host, dict[Node, Node | None](zip(stored, stored))
    if not marks_of(users, stored[0]) or planner.pending(_captured(host, stored[0])):
        return chain
    for size in stored[0].shape:
        planner.size(size)
    later = [
        node for node in later if node.op == "tabulate" and not host.has(node) and all(map(host.knows, node.shape))
    ]
    leader = Loops(host, stored[0])
    if not _shares_rows(leader) or (host.is_apart and (leader.scratch or not leader.long or not host.target.gpu)):
        return chain
    if leader.scratch:
        folds = _folds_of_scan(planner, stored[0], later, users) if _is_read_by(stored[0], later, users, roots) else {}
        return chain | {stored[0]: None, **folds} if folds else chain
    if not leader.long:
        return chain | _stencil_over(planner, stored, later, users, roots) if host.target.gpu else chain
    members = {
        node: node for node in stored if node.shape == leader.row_shape and not planner.pending(_captured(host, node))
    }
    is_crossed = False
    for node in later if leader.folds and stored[0] in members else ():
        marks = {mark: each for member, each in members.items() for mark in marks_of(users, member)}
        if node in chain or len(members) >= _LONGEST_CHAIN or marks.keys().isdisjoint(_captured(host, node)):
            continue
        joined = unstaged(host, node, only=marks)
        if planner.pending(_captured(host, joined)):
            continue
        loops = Loops(host, joined)
        if host.is_apart and not (node.shape == leader.row_shape and _is_one_pass(host, [*members.values(), joined])):
            continue
        if _has_rows_of(leader, loops, node, marks):
            chain[node] = joined
            members |= {node: joined} if node.shape == leader.row_shape else {}
        elif _may_cross(leader, loops):
            chain[node], is_crossed = joined, True
    if is_crossed:  # other folds down the columns of what these read can go with them
        read = inputs_of(host.placement, filter(None, chain.values()))
        ready = (
            node
            for node in later
            if node not in chain and node.depth == 1 and inputs_of(host.placement, [node]) <= read
        )
        chain |= {node: node for node in ready if node in roots and _may_cross(leader, Loops(host, node))}
    if len(chain) > len(stored) and not host.is_apart:  # so can plain maps of what they read
        read = inputs_of(host.placement, filter(None, chain.values()))
        plain = (node for node in later if node not in chain and node in roots and not node.depth)
        chain |= {
            node: node
            for node in plain
            if _is_beside(leader, read, node) and not planner.pending(_captured(host, node))
        }
    # The first tells folds down the columns what the rows are.
    unread = (node for node in list(members)[is_crossed:] if _is_read_by(node, chain, users, roots))
    return chain | dict.fromkeys(list(unread))


def _is_one_pass(host: PlanBuilder, maps: Sequence[Node]) -> bool:
    """Such folds can be split among blocks together, just as each could be alone."""
    both = Nest.unplanned(host, maps)
    return len(set(map(_form, both.loops))) == 1 and both.rows.in_one_pass() is not None


def _stencil_over(
    planner: Planner,
    stored: Sequence[Node],
    later: Sequence[Node],
    users: Mapping[Node, set[Node]],
    roots: Collection[Node],
) -> dict[Node, Node | None]:
    """The maps that read `stored`, if they are one stencil whose threads can keep those in registers."""
    host, marks = planner.host, {mark: node for node in stored for mark in marks_of(users, node)}
    readers = [node for node in later if any(node in users[mark] for mark in marks)]
    if not all(_is_read_by(node, readers, users, roots) for node in stored) or host.program.hints:
        return {}
    if {node.shape for node in readers} != {stored[0].shape} or any(Loops(host, node).folds for node in readers):
        return {}
    if sum(map(_size, stored)) * sum(map(_size, readers)) > _LARGEST_JOIN:
        return {}
    joined = {node: unstaged(host, node, only=marks) for node in readers}
    if any(planner.pending(_captured(host, each)) for each in joined.values()):
        return {}
    both = Nest.unplanned(host, joined.values())
    return {**dict.fromkeys(stored), **joined} if both.has_one_shape and takes_in_stages(both) else {}


def _size(array: Node) -> int:
    return len(varying(nest(array)[1]))


def _is_read_by(array: Node, maps: Collection[Node], users: Mapping[Node, set[Node]], roots: Collection[Node]) -> bool:
    """Whether `array` is stored for the sake of those maps alone."""
    marks = marks_of(users, array)
    is_inner = bool(marks) and users[array] == set(marks) and not any(each in roots for each in (array, *marks))
    return is_inner and all(users[mark] and users[mark].issubset(maps) for mark in marks)


def marks_of(users: Mapping[Node, set[Node]], array: Node) -> list[Node]:
    """Those by which the compiler chose to store `array`."""
    return sorted((user for user in users[array] if user.op == "mark" and user.attr.kind == "stored"), key=hash)


def _captured(host: PlanBuilder, array: Node) -> list[Node]:
    return list(host.placement.body(array).captured)


def _has_rows_of(leader: Loops, loops: Loops, array: Node, marks: Collection[Node]) -> bool:
    """Whether `array` reads `marks` at one row, which all its own folds are for. `loops` has those maps inlined."""
    host = leader.host
    if len(nest(array)[0]) < len(loops.variables):  # it takes a stored map whole, and not a row at a time
        return False
    nodes = evaluated(host.placement, [opened(host, array, loops.variables)], lambda node: not node.free)
    loads = (subscripts(node) for node in within(host.placement, nodes) if is_element(node))
    reads, row = (
        {tuple(at) for source, at in loads if source in marks},
        tuple(loops.variables[at] for at in loops.row_axes),
    )
    is_sure = all(loops.is_sure(fold) and set(row) <= fold.free for fold in loops.folds)
    return reads == {row} and is_sure and not loops.scratch and _form(loops) == _form(leader)


def _folds_of_scan(
    planner: Planner, scan: Node, later: Sequence[Node], users: Mapping[Node, set[Node]]
) -> dict[Node, Node]:
    host, marks = planner.host, dict.fromkeys(marks_of(users, scan), scan)
    readers = [node for node in later if any(node in users[mark] for mark in marks)]
    if any(each.shape != scan.shape[:-1] or len(nest(each)[0]) != len(each.shape) for each in readers):
        return {}
    joined = {each: unstaged(host, each, only=marks) for each in readers}
    is_ready = not any(planner.pending(_captured(host, each)) for each in joined.values())
    return joined if readers and is_ready and folded_scan(Domain(Nest.unplanned(host, joined.values()).job)) else {}
