"""The passes over kernel IR, in order."""

from ikun.lowering.kernel.conditions import settle_conditions
from ikun.lowering.kernel.constant_folding import fold
from ikun.lowering.kernel.copies import forward_copies
from ikun.lowering.kernel.cse import hoist, share
from ikun.lowering.kernel.flat_loops import flatten_loops
from ikun.lowering.kernel.instructions import select_instructions
from ikun.lowering.kernel.limits import fit
from ikun.lowering.kernel.pair_conversions import convert_in_pairs
from ikun.lowering.kernel.prune import bind_info, prune
from ikun.lowering.kernel.rewrite import each_body, each_kernel
from ikun.lowering.kernel.tidy import tidy
from ikun.lowering.trace import Lowered, Pass

KERNEL_PASSES: list[Pass[Lowered, Lowered]] = [
    Pass("fold-kernels", "Folds constants, copies, and branches and loops whose course is known.", each_body(fold)),
    Pass("select-instructions", "Picks shifts, masks and fused multiply-adds.", each_body(select_instructions)),
    Pass("hoist", "Moves arithmetic that a loop repeats unchanged out of it.", each_body(hoist)),
    Pass("share-kernels", "Computes and loads each value of a kernel once.", each_body(share)),
    Pass("settle-conditions", "Drops the tests whose outcome a branch has decided.", each_body(settle_conditions)),
    Pass("forward-copies", "Stores a thread's array itself in place of a copy of it.", each_body(forward_copies)),
    Pass("pair-conversions", "Converts packs of 8-bit floats two at a time.", each_body(convert_in_pairs)),
    Pass("tidy", "Rearranges branches and small arrays, so that the code reads better.", each_body(tidy)),
    Pass("prune-kernels", "Drops the ops, variables and buffers that no output needs.", each_kernel(prune)),
    Pass("flatten-loops", "Writes nested loops over a thread's array as one.", each_body(flatten_loops)),
    Pass("bind-info", "Reads each scalar and size once from the one struct that carries them.", each_kernel(bind_info)),
    Pass(
        "fit-limits", "Checks the target's limits, and packs buffers that Metal has no slot for.", fit, optional=False
    ),
]
