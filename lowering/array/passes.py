"""The array passes, in order."""

from ikun.lowering.array.batching import batch
from ikun.lowering.array.checks import RANGES, hoist_checks
from ikun.lowering.array.contraction import contract
from ikun.lowering.array.distribute import distribute
from ikun.lowering.array.folds import parallelise, prune
from ikun.lowering.array.fuse import fuse
from ikun.lowering.array.hints import read_hints
from ikun.lowering.array.matrix_operands import store_operands
from ikun.lowering.array.nested_folds import merge_folds
from ikun.lowering.array.reshapes import split_axes
from ikun.lowering.array.rewrite import Renamer, rewriting
from ikun.lowering.array.shared_values import store_shared_values
from ikun.lowering.array.simplify import ALGEBRA, APPROXIMATIONS, CONSTANTS, STRENGTH
from ikun.lowering.trace import Pass
from ikun.model.ir.program import Program

ARRAY_PASSES: list[Pass[Program, Program]] = [
    Pass(
        "share",
        "Numbers loop variables alike, so that equal expressions are one and are computed once.",
        lambda program, _: Renamer(program.builder).program(program),
        optional=False,
    ),
    Pass("read-hints", "Notes schedules and registers, and keeps the stages and contexts.", read_hints, optional=False),
    Pass("fold-constants", "Computes now what does not depend on the inputs.", rewriting(CONSTANTS, APPROXIMATIONS)),
    Pass("contract", "Joins a product with the sums that use it, at all its uses or at none.", contract),
    Pass(
        "share-with-host",
        "Stores the maths that both the host and the GPU need, so that they see one value.",
        store_shared_values,
    ),
    Pass("fuse", "Computes each element where it is used, so that arrays between steps are never stored.", fuse),
    Pass("parallelise", "Finds the folds and scans that need not run in order.", parallelise),
    Pass("simplify", "Applies the algebra that keeps every result the same.", rewriting(CONSTANTS, ALGEBRA)),
    Pass("prove-ranges", "Removes the checks and clamps that can never act.", rewriting(CONSTANTS, RANGES, ALGEBRA)),
    Pass("hoist-checks", "Moves checks on sizes out of the loops, to the host.", hoist_checks),
    Pass("reduce-strength", "Puts cheaper operations in place of divisions.", rewriting(STRENGTH)),
    Pass("prune-states", "Drops the values that a loop carries and nothing reads.", prune),
    Pass("merge-folds", "Makes a fold of folds one fold, in the order of memory.", merge_folds),
    Pass("split-axes", "Gives a map the axes of the reshaped rows that it reads, so that they fuse.", split_axes),
    Pass("batch", "Makes the loops or scatters of all of a map's elements one, which all threads share.", batch),
    Pass("store-operands", "Puts the operands of products in the form that tiles read best.", store_operands),
    Pass("distribute", "Gives a kernel of its own to each inner loop that would otherwise be repeated.", distribute),
]
