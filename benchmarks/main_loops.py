"""Checks the machine code of products' main loops, for sm_90. No GPU is needed. Exits with 1 if a row has a fault.

python benchmarks/main_loops.py                    the set `matrix` of estimates.py
python benchmarks/main_loops.py products 'conv*'   sets and rows, by name or pattern

A fault is a spill, a bank conflict, an operand that is copied in less than 16 bytes, or no copy that overlaps products.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence

from estimates import named
from full_size import Row

import ikun
from ikun.runtime import nvrtc
from ikun.runtime.profile.sass import Instruction, disassemble

PRODUCTS = {"HMMA", "IMMA", "QMMA"}


def main_loop(code: Sequence[Instruction], products: set[str]) -> Sequence[Instruction]:
    """Of the loops with a barrier, the shortest that has the most products."""
    loops = [code[each.target : at + 1] for at, each in enumerate(code) if each.op == "BRA" and 0 <= each.target <= at]
    loops = [loop for loop in loops if any(each.op == "BAR" for each in loop)]
    return max(loops, key=lambda loop: (sum(each.op in products for each in loop), -len(loop)), default=[])


def width(access: Instruction) -> int:
    bits = {"128": 128, "64": 64, "U16": 16, "S16": 16, "U8": 8, "S8": 8}
    return next((bits[mod] for mod in access.mods if mod in bits), 32) // 8


def overlapped(loop: Sequence[Instruction], products: set[str]) -> Iterator[bool]:
    """For each product of a later round, whether a load from device memory is under way."""
    groups, scoreboards = [False], set[int]()  # whether each group has a `cp.async`; those that loads will free
    for is_later in False, False, False, True:
        for each in loop:
            scoreboards = {number for number in scoreboards if not each.waits >> number & 1}
            if each.op == "LDGSTS":
                groups[-1] = True
            elif each.op == "LDG":
                scoreboards.add(each.sets)
            elif each.op == "LDGDEPBAR":
                groups.append(False)
            elif each.op == "DEPBAR":
                groups = groups[-1 - int(each.operands[1], 16) :]
            elif each.op in products and is_later:
                yield any(groups) or bool(scoreboards)


def is_clean(row: Row, fixed: bool) -> bool:
    """Prints a line for each launch that multiplies tiles."""
    found = ikun.profile(row.graph, row.sizes, {name: make() for name, make in row.inputs.items()}, fixed)
    compiled, faults = ikun.compile(row.graph, "cuda", sizes=row.sizes if fixed else None), False
    for step in (step for step in found.steps if step.kernel):
        function = disassemble(nvrtc.cubin(compiled.only(step.name), nvrtc.DEFAULT_ARCHITECTURE))[step.name]
        products = PRODUCTS if PRODUCTS.intersection(each.op for each in function.code) else {"FFMA"}
        loop = main_loop(function.code, products)
        if not (hidden := list(overlapped(loop, products))):
            continue
        spills, conflicts = sum(each.op in ("LDL", "STL") for each in function.code), step.kernel.work.bank_conflicts
        copies = [each for each in loop if each.op == "LDGSTS"] or [each for each in loop if each.op == "LDG"]
        widths, share = sorted({*map(width, copies)}), sum(hidden) / len(hidden)
        is_faulty = bool(spills or conflicts or widths != [16] or not share)
        counts = f"{function.registers:9} {spills:6} {conflicts:14,.0f} {', '.join(map(str, widths)):>10} {share:10.0%}"
        print(f"{step.name:46} {counts}{'  FAULT' * is_faulty}", flush=True)
        faults |= is_faulty
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["matrix"], help="of rows or sets in estimates.py")
    parser.add_argument("--fixed", action="store_true", help="compile for these sizes alone")
    options = parser.parse_args()
    if not (rows := [row for rows in named(options.names).values() for row in rows]):
        parser.error("no set or row has such a name")
    print(f"{'launch':46} registers spills bank conflicts copy bytes overlapped")
    return sum(not is_clean(row, options.fixed) for row in rows) > 0


if __name__ == "__main__":
    sys.exit(main())
