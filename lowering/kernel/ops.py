"""What kernel IR can say: one record for each op. Generic passes ask these, and know few ops by name.

`index` and `small` arithmetic is plain C, and the two may be mixed, which gives `index`. Other integers wrap.
Floats of 8 and 16 bits are only moved, chosen and converted. Offsets count elements. Every float op rounds its
result, so only `fma` and `mul_add` are fused.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ikun.lowering.kernel import checks, op_folds
from ikun.lowering.kernel.ir import Op, Region, Value
from ikun.lowering.kernel.op_folds import Fold
from ikun.model.ir.node import COMPARISONS, MATHS, PRIMITIVES

SHUFFLES = ("shuffle", "shuffle_xor", "shuffle_up", "shuffle_down")
GEOMETRY = ("thread_index", "block_index", "block_size", "grid_size")
LOOPS = frozenset({"for", "doubling", "while"})


@dataclass(frozen=True)
class Definition:
    """An op's traits. Those of the ops in its regions come on top."""

    operands: str  # their names; `?` marks one that may be left out, `*` any number
    summary: str
    verify: Callable[[Op], object]  # truthy if the types and the attribute are right
    results: int | None = 1  # None: as many as its regions yield
    regions: int = 0
    reads: tuple[int, ...] = ()  # positions of the pointers that it reads through
    writes: tuple[int, ...] = ()
    allocates: bool = False  # each one is new memory, so two that look alike are two
    side_effects: bool = False  # it stays, in order, even if nothing uses its results or reads what it wrote
    synchronises: bool = False  # after it, what other threads wrote may be seen
    convergent: bool = False  # other threads take part, so it cannot move in or out of a branch
    speculatable: bool = False  # harmless where it would not have run
    isolated: bool = False  # its region sees only its own arguments, and keeps them and all its results
    commutative: bool = False
    aliases: int | None = None  # the position of the operand whose memory or value its result is
    fold: Fold | None = None

    @property
    def pure(self) -> bool:
        """Whether its results depend on its operands alone, and are all that it does."""
        return not (self.reads or self.writes or self.allocates or self.side_effects or self.convergent or self.regions)

    def takes(self, count: int) -> bool:
        return "*" in self.operands or 0 <= len(self.operands.split()) - count <= self.operands.count("?")

    @staticmethod
    def rebuild(op: Op, operands: Iterable[Value], regions: Sequence[Region] | None = None) -> Op:
        """`op` on other operands, and perhaps with other regions. It defines the same values."""
        kept = op.regions if regions is None else tuple(regions)
        return Op(op.name, tuple(operands), op.results, op.attr, kept, op.origins)


_UNARY = (MATHS - {"atan2"}) | {"neg", "abs", "not", "isnan", "bit_not", "popcount", "cast", "bitcast", "tf32"}
_COMMUTATIVE = {"add", "mul", "eq", "ne", "and", "or", "bit_and", "bit_or", "bit_xor", "mulhi"}


def _primitive(name: str) -> Definition:
    return Definition(
        "a" if name in _UNARY else "a b c" if name in ("fma", "mul_add", "select") else "a b",
        "The primitive of that name in array IR.",
        checks.comparison if name in COMPARISONS else checks.PRIMITIVES.get(name, checks.arithmetic),
        speculatable=name not in ("quotient", "remainder"),  # elsewhere the divisor may be 0
        commutative=name in _COMMUTATIVE,
        fold=op_folds.primitive,
    )


def _leaf(summary: str, verify: Callable[[Op], object]) -> Definition:
    return Definition("", summary, verify, speculatable=True)


def _barrier(summary: str) -> Definition:
    return Definition("", summary, checks.barrier, results=0, side_effects=True, synchronises=True, convergent=True)


_PACK = "array at pointer offset width count?"

OPS: dict[str, Definition] = {
    **{name: _primitive(name) for name in sorted(PRIMITIVES)},
    "const": _leaf("The number in its attribute.", checks.const),
    "constant": _leaf("A number that each entry point gives.", checks.constant),
    "load_info": _leaf("A field of the struct that carries the kernel's scalars and sizes.", checks.named),
    **{name: _leaf("That number of the launch, along an axis.", checks.geometry) for name in GEOMETRY},
    "copy": Definition("value", "The same value.", checks.copy, speculatable=True, aliases=0, fold=op_folds.copy),
    "foreign": Definition("args*", "A call of the user's function.", checks.foreign, side_effects=True),
    "variable": Definition("initial", "A scalar that can be assigned.", checks.variable, allocates=True),
    "local": Definition("count", "An array of one thread's, uninitialised.", checks.local, allocates=True),
    "shared": Definition("", "An array of one block's, uninitialised.", checks.shared, allocates=True),
    "dynamic_shared": Definition("", "The bytes that the launch gives a block.", checks.dynamic_shared, allocates=True),
    "view": Definition("pointer bytes", "The memory from there on, retyped.", checks.view, aliases=0),
    "load": Definition("pointer offset?", "An element, or that field of it.", checks.load, reads=(0,)),
    "store": Definition(
        "pointer offset? value", "Sets an element, or that field of it.", checks.store, results=0, writes=(0,)
    ),
    "load_pack": Definition(
        _PACK,
        "Reads `width` aligned elements into a local array, in wide accesses; zeros past `count`.",
        checks.pack,
        results=0,
        reads=(2,),
        writes=(0,),
    ),
    "store_pack": Definition(
        _PACK,
        "Writes `width` aligned elements from a local array, in wide accesses; none past `count`.",
        checks.pack,
        results=0,
        reads=(0,),
        writes=(2,),
    ),
    "store_streaming": Definition(
        "array at pointer offset width",
        "Writes whole, aligned cache lines from a local array, past the cache. A fence must follow.",
        checks.pack,
        results=0,
        reads=(0,),
        writes=(2,),
    ),
    "store_kept": Definition(
        "array flags pointer offset width",
        "Writes side by side those elements of a local array whose flags are set. `width` is a multiple of 16.",
        checks.kept_pack,
        results=0,
        reads=(0, 1),
        writes=(2,),
    ),
    "starts_line": Definition("pointer", "Whether it is aligned to a cache line.", checks.starts_line),
    "prefetch": Definition(
        "pointer offset width",
        "Starts to bring those elements into the cache. They need not exist.",
        checks.prefetch,
        results=0,
        reads=(0,),
        side_effects=True,
    ),
    "convert_pack": Definition(
        "to from width",
        "Casts all of one local array into another, between `f32` and an 8-bit float.",
        checks.conversion_of_pack,
        results=0,
        reads=(1,),
        writes=(0,),
    ),
    "divide_by": Definition(
        "dividend divisor reciprocal",
        "The quotient of two indices, by multiplying. The host gives `2^62 / divisor`, rounded up.",
        checks.division,
        speculatable=True,
    ),
    "unpack_field": Definition(
        "word shift mask bias",
        "`f32(word >> shift & mask) + bias`, for a mask of up to 8 bits and a small whole bias.",
        checks.bit_field,
        speculatable=True,
    ),
    "udot": Definition(
        "a at_a b at_b width total", "`total` plus the dot product of two runs of bytes.", checks.udot, reads=(0, 2)
    ),
    "mma": Definition(
        "total at a at_a b at_b",
        "Adds the product of two matrices to a third, on that matrix unit. Each lane gives its fragments.",
        checks.mma,
        results=0,
        reads=(0, 2, 4),
        writes=(0,),
        convergent=True,
    ),
    "load_matrices": Definition(
        "array at tile offset",
        "Each lane names 16 aligned bytes, and gets a word of each 8 lanes' rows; of their columns if `transposed`. "
        "With `left_bytes` or `right_bytes`, the columns are of single bytes and make fragments of that side.",
        checks.load_matrices,
        results=0,
        reads=(2,),
        writes=(0,),
        convergent=True,
    ),
    "trade_pairs": Definition(
        "array at",
        "Of four 2-byte items, an even lane gives its last two for the first two of the next lane.",
        checks.trade_pairs,
        results=0,
        reads=(0,),
        writes=(0,),
        convergent=True,
    ),
    "copy_async": Definition(
        "tile at pointer offset width valid?",
        "Starts to copy `width` aligned elements to shared memory, or zeros if not `valid`.",
        checks.copy_async,
        results=0,
        reads=(2,),
        writes=(0,),
    ),
    "commit_copies": Definition(
        "", "Makes a group of the copies started since the last.", checks.bare, 0, side_effects=True
    ),
    "await_copies": Definition(
        "pending",
        "Waits for this thread's groups of copies but the last few.",
        checks.bare,
        0,
        side_effects=True,
        synchronises=True,
    ),
    "swizzle": Definition(
        "row column columns",
        "The offset in a tile whose rows permute their chunks of that many elements, to spare the banks.",
        checks.swizzle,
        speculatable=True,
    ),
    "fast_exp2": Definition(
        "a", "`exp2` within 2 ulp, with no subnormal result.", checks.PRIMITIVES["tf32"], speculatable=True
    ),
    "if": Definition(
        "cond",
        "What the chosen region yields. Its attribute may name a loop in whose later rounds it fails too, once it has.",
        checks.branch,
        results=None,
        regions=2,
    ),
    "call": Definition(
        "args*",
        "What its region yields for those arguments: a function of the name in its attribute.",
        checks.call,
        results=None,
        regions=1,
        isolated=True,
    ),
    "for": Definition("start stop step", "Counts up by `step`.", checks.counted, results=0, regions=1),
    "doubling": Definition("start stop", "Counts up by doubling.", checks.counted, results=0, regions=1),
    "while": Definition(
        "",
        "Runs its second region while its first yields true.",
        checks.repeated,
        results=0,
        regions=2,
        side_effects=True,  # it may never end
    ),
    "return": Definition("", "Leaves the kernel.", checks.bare, results=0, side_effects=True),
    "fail": Definition("", "Stops the device with an assertion of that text.", checks.named, 0, side_effects=True),
    "comment": Definition("", "Text for the reader.", checks.named, results=0),
    "barrier": _barrier("Waits for the block, and orders its shared memory; with `device`, all its memory."),
    "warp_barrier": _barrier("Waits for the warp, and orders its shared memory."),
    "fence": Definition(
        "", "Orders this thread's accesses for the device.", checks.bare, 0, side_effects=True, synchronises=True
    ),
    **{name: Definition("value lane", "Another lane's value.", checks.shuffle, convergent=True) for name in SHUFFLES},
    "fold_lanes": Definition(
        "value lanes", "That monoid over each group of up to 32 lanes.", checks.fold, convergent=True
    ),
    "fold_block": Definition(
        "value lanes partials",
        "The same; more than 32 lanes are the whole block, whose warps meet in a shared array, at a barrier.",
        checks.fold,
        reads=(2,),
        writes=(2,),
        side_effects=True,
        synchronises=True,
        convergent=True,
    ),
    "vote": Definition("cond", "Whether it holds in `any` or `all` lanes.", checks.vote, convergent=True),
    "ballot": Definition("cond", "A bit for each lane where it holds.", checks.ballot, convergent=True),
    "active_mask": Definition("", "A bit for each lane that is here.", checks.ballot, convergent=True),
    "atomic": Definition(
        "pointer offset value",
        "Combines an element with `value` in one step, and gives what it held.",
        checks.atomic,
        reads=(0,),
        writes=(0,),
        side_effects=True,
    ),
    "atomic_load": Definition(
        "pointer offset", "A load that sees other blocks' writes.", checks.load, reads=(0,), side_effects=True
    ),
    "atomic_store": Definition(
        "pointer offset value", "A store that other blocks see.", checks.store, 0, writes=(0,), side_effects=True
    ),
}

PURE = frozenset(name for name, definition in OPS.items() if definition.pure and definition.results)
