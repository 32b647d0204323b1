"""The H100 SXM: published or assumed figures, then those that `benchmarks/calibration.py` fits to measured times."""

from typing import NamedTuple

from ikun.runtime.profile.sass import Instruction

NAME, ARCHITECTURE, CAPABILITY = "H100 SXM", "sm_90", 90
MOST_SHARED = 227 << 10  # bytes for a block
SMS, WARPS_PER_SM, CYCLES_PER_US = 132, 64, 1980
L1_BYTES = 256 << 10  # with shared memory
L2_BYTES = 25 << 20  # half of the 50 MB, since each of its two partitions keeps its own copy
L2_SLICES = 80
L2_BYTES_PER_US = 7e6  # assumed: no measured kernel is clearly bound by it, and one needs over 6e6
LAUNCH_US = 3
HOST_WAIT_US = 15  # assumed: a copy to the host, the wake-up, and an idle device until the next launch
LOOK_BACK_TRIPS = 4  # assumed, for each poll or fence of a look-back: two rounds, at twice the idle latency

# Cycles until a result arrives.
SHARED_LATENCY, L1_LATENCY, L2_LATENCY, OTHER_LATENCY, BRANCH_LATENCY = 28, 38, 260, 22, 8

# For each pipe of a scheduler, its instructions and the cycles that each holds it. Others take only an issue slot.
PIPES: dict[str, dict[str, float]] = {
    "ALU pipe": dict.fromkeys(
        "IADD3 LEA LOP3 PLOP3 SHF ISETP FSETP FSET SEL FSEL FMNMX PRMT MOV IABS IMNMX VIMNMX VIMNMX3 VIADDMNMX SGXT "
        "BMSK P2R R2P F2FP I2FP F2IP HMNMX2 VOTE".split(), 2),
    "IMAD pipe": {"IMAD": 2, "IDP": 2, "IMAD.WIDE": 4, "IMAD.HI": 4},
    "special functions": dict.fromkeys("MUFU I2F F2I F2F FRND POPC FLO BREV FCHK".split(), 8),
    "FP64 pipe": dict.fromkeys("DADD DMUL DFMA DSETP".split(), 2),
    # Not validated: mma.sync is reported to reach about 62% of the dense peak, which would be 4 cycles.
    "tensor cores": {"HMMA": 6.4, "HMMA.1688": 3.2, "HMMA.1688.TF32": 6.4, "IMMA": 6.4, "DMMA": 16},
}  # fmt: skip


class Fitted(NamedTuple):
    dram_bytes_per_us: float = 3049000.0  # reads and writes together
    dram_latency: float = 775.2  # cycles for a load from an idle DRAM
    queueing: float = 0.07416  # that latency grows by this times load / (1 - load)
    issue_cycles: float = 1.099  # for each issue slot: register bank conflicts, and a clock below its peak
    pass_cycles: float = 1.108  # for each pass through the L1's banks
    block_start: float = 607.2  # cycles from a block's end until the next one runs in its place
    look_back_wait: float = 19.92  # DRAM latencies for which a block of a scan spins on the blocks before it
    atomic_us: float = 0.0003657  # for each turn of an L2 slice's atomic unit
    partial_store_us: float = 4.555e-06  # of DRAM's time, for each sector that its first store fills only in part


FITTED = Fitted()


def resident_blocks(registers: int, shared: int, threads: int) -> tuple[int, str]:
    """How many blocks fit on a multiprocessor, and what limits them."""
    warps = -(-threads // 32)
    limits = {
        "threads": WARPS_PER_SM // warps,
        "blocks": 32,
        "registers": 16384 // (-(-registers // 8) * 256) * 4 // warps,
        "shared memory": (228 << 10) // max(-(-shared // 128) * 128, 1024),
    }
    limit = min(limits, key=limits.__getitem__)
    return limits[limit], limit


def pipe_of(instruction: Instruction) -> tuple[int, float]:
    """The pipe's number or -1, and the cycles for which the instruction holds it."""
    op, mods = instruction.op, instruction.mods
    names = ".".join([op, *mods[:1], *mods[-1:]]), ".".join([op, *mods[:1]]), op
    held = ((number, cycles[name]) for number, cycles in enumerate(PIPES.values()) for name in names if name in cycles)
    return next(held, (-1, 0))
