"""The cost model: what bytes, operations and launches are worth. The passes and the schedules weigh choices with it.

Time is counted in the bytes that the whole device could move meanwhile.
"""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

from ikun.lowering.target import Target
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import MATHS, Node

OPERATIONS_FOR_A_BYTE = 10  # an H100 does 30 T operations, and moves 3 TB, a second; a CPU core's ratio is alike
SECTOR_BYTES = 32  # the least that a read of memory brings
ACCESS, MATHS_CALL = 6, 16  # operations: a load that the cache serves, and a function such as `exp`
_OPERATIONS = dict.fromkeys((MATHS - {"floor", "ceil", "round"}) | {"div", "floordiv", "mod", "foreign"}, MATHS_CALL)
_OPERATIONS |= {"pow": 60, "tan": 40, "atan2": 40, "sin": 30, "cos": 30}
_BLOCK_THREADS = 256


class Cost(NamedTuple):
    bytes: float = 0
    operations: float = 0

    @property
    def time(self) -> float:
        """Memory and arithmetic work side by side, so the slower sets the pace."""
        return max(self.bytes, self.operations / OPERATIONS_FOR_A_BYTE)


def is_element(node: Node) -> bool:
    """Whether `node` takes one scalar from an array."""
    return node.op == "index" and not node.shape


def operations(node: Node) -> int:
    """Those of `node` itself, without its arguments or its rounds."""
    return ACCESS if is_element(node) else _OPERATIONS.get(node.op, 1)


def cost_of(nodes: Iterable[Node], var: Node) -> Cost:
    """Of evaluating `nodes` for one more value of `var`."""
    varying = [node for node in nodes if var in node.free]
    return Cost(sum(node.dtype.bytes for node in varying if is_element(node)), sum(map(operations, varying)))


def access_bytes(load: Node, stride: int | None) -> int:
    """What memory moves for `load`, where neighbouring threads read `stride` elements apart. None is far."""
    return SECTOR_BYTES if stride is None else min(abs(stride) * load.dtype.bytes, SECTOR_BYTES)


def shortest_share(target: Target, each_round: float, launches: int = 1) -> int:
    """The rounds, of that time each, that a block gets through in the time of those launches."""
    return ceil(launches * target.launch_bytes / max(each_round, 1))


def splits(target: Target, blocks: h.Expr, threads: int, rounds: h.Expr, shortest: h.Expr) -> h.Expr:
    """Among how many blocks to share the `rounds` of each of `blocks`: as many as are idle, if each gets `shortest`."""
    idle = h.call("floordiv", target.resident_blocks * _BLOCK_THREADS // threads, h.largest(blocks, 1))
    worthwhile = h.call("floordiv", rounds, shortest)
    return 1 if {0, 1} & {idle, worthwhile} else h.largest(h.call("min", idle, worthwhile), 1)
