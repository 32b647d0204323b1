"""Converts a pack of 8-bit floats all at once, on a target whose instructions convert them two at a time."""

from collections import defaultdict

from ikun.lowering.kernel.ir import Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.scalars import F8E4M3, F8E5M2, F32

PAIRED = Rule("convert in pairs", "A pack of 8-bit floats that is only converted is converted as a whole.")


def convert_in_pairs(kernel: Kernel, log: Log) -> Region:
    """The casts of single elements are then unused, which is for pruning to see."""
    if not log.target.converts_fp8_pairs:
        return kernel.body
    everything = list(kernel.body.walk())
    makers = {result: op for op in everything for result in op.results}
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in everything:
        for operand in (*op.operands, *(value for region in op.regions for value in region.yields)):
            users[operand].append(op)
    replacements: dict[Op, list[Op]] = {}
    floats: dict[Value, Value] = {}

    def is_cast(op: Op | None) -> bool:
        return op is not None and op.name == "cast" and F32 in (op.operands[0].type, op.results[0].type)

    for local in everything:
        if local.name != "local" or local.results[0].type not in (Pointer(F8E4M3, "local"), Pointer(F8E5M2, "local")):
            continue
        (array,), (width,) = local.results, local.operands
        packs = [op for op in users[array] if op.name in ("load_pack", "store_pack")]
        # An array of several packs is kept for longer, and as floats would take four times the registers.
        if len(packs) != 1 or packs[0].operands[4] is not width:
            continue
        pack, wide = packs[0], Value(Pointer(F32, "local"), f"{array.name}_floats")
        accesses = [op for op in users[array] if op is not pack]
        if pack.name == "store_pack":
            if not all(op.name == "store" and is_cast(makers.get(op.operands[-1])) for op in accesses):
                continue
            for op in accesses:
                cast = makers[op.operands[-1]]
                operands = (wide, op.operands[1], cast.operands[0])
                replacements[op] = [Op("store", operands, origins=op.origins | cast.origins)]
            replacements[pack] = [Op("convert_pack", (array, wide, width), origins=pack.origins), pack]
        else:
            only_cast = all(op.name == "load" and all(map(is_cast, users[op.results[0]])) for op in accesses)
            if not only_cast or array.type != Pointer(F8E4M3, "local"):  # the other format widens by a shift
                continue
            for op in accesses:
                element = Value(F32, next((cast.results[0].name for cast in users[op.results[0]]), ""))
                replacements[op] = [Op("load", (wide, op.operands[1]), (element,), origins=op.origins)]
                for cast in users[op.results[0]]:
                    replacements[cast], floats[cast.results[0]] = [], element
            replacements[pack] = [pack, Op("convert_pack", (wide, array, width), origins=pack.origins)]
        replacements[local] = [local, Op("local", (width,), (wide,), origins=local.origins)]
        log.fired(PAIRED, pack.origins, pack)

    def rewritten(region: Region) -> Region:
        ops = (each for op in region.ops for each in replacements.get(op, [op]))
        return with_ops(
            region, [substituted(op, floats, list(map(rewritten, op.regions)) or None) for op in ops], floats
        )

    return rewritten(kernel.body) if replacements else kernel.body
