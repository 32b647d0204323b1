"""A profile in words, for the command line and for the editor."""

from collections.abc import Iterator, Mapping

from ikun.lowering.explain.units import counted, in_bytes, in_count, in_seconds, joined
from ikun.model.errors import RunError
from ikun.runtime.profile.results import KernelProfile, Profile, StepProfile, Work

STEP_COLUMNS = ("launch", "estimated", "limited by", "of memory limit", "registers", "occupancy")
LINE_COLUMNS = ("instructions", "sectors used", "bank conflicts")
LINE_HELP = """Instructions: how many an average warp runs for that line.
Sectors used: the bytes that its requests to global memory want, of the 32-byte sectors that they fetch.
Bank conflicts: its passes through shared memory, beyond the fewest that its bytes need."""


def named_number(given: str) -> tuple[str, float]:
    name, _, number = given.rpartition("=")
    try:
        if name:
            return name, int(number) if number.lstrip("-").replace("_", "").isdecimal() else float(number)
    except ValueError:
        pass
    raise RunError(f"{given!r} is not a name, '=' and a number")


def as_typed(sizes: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value:{'d' if isinstance(value, int) else 'g'}}" for name, value in sizes.items())


def in_microseconds(microseconds: float) -> str:
    return in_seconds(microseconds / 1e6)


def headline(profile: Profile) -> str:
    sizes = ", ".join(
        f"{name} = {value:,{'d' if isinstance(value, int) else 'g'}}" for name, value in profile.sizes.items()
    )
    return (
        f"Estimated, not measured: {in_microseconds(profile.microseconds)} a call on an {profile.gpu}"
        f"{f' at {sizes}' if sizes else ''}. "
        f"Reading the inputs and writing the outputs once would take {in_microseconds(profile.floor_microseconds)}."
    )


def step_cells(step: StepProfile) -> tuple[str, ...]:
    time = (f"{step.count:,} x " if step.count > 1 else "") + in_microseconds(step.microseconds)
    cells = step.name, time, step.limit, f"{step.memory_share:.0%}" if step.memory_share else ""
    return (*cells, str(step.kernel.registers), f"{step.kernel.occupancy:.0%}") if step.kernel else (*cells, "", "")


def line_cells(work: Work, kernel: KernelProfile) -> tuple[str, str, str]:
    """Instructions are those of an average warp. Sectors and conflicts are those of the whole grid."""
    each = work.instructions / kernel.warps
    sectors = f"{in_count(work.sectors_used)} of {in_count(work.sectors_fetched)}" if work.sectors_fetched else ""
    conflicts = in_count(work.bank_conflicts) if work.shared_requests else ""
    return f"{each:,.0f}" if each >= 9.95 else f"{each:.1f}".removesuffix(".0"), sectors, conflicts


def details(kernel: KernelProfile) -> Iterator[str]:
    work, shared = kernel.work, f"{in_bytes(kernel.shared_bytes)} of shared memory" * bool(kernel.shared_bytes)
    blocks = f"{counted(kernel.blocks, 'block')} of {counted(kernel.threads, 'thread')}"
    yield f"{joined(' and ', blocks, shared)}. Occupancy is limited by {kernel.occupancy_limit}."
    busy = sorted(kernel.busy.items(), key=lambda item: -item[1])
    times = [f"{unit} {in_microseconds(time)}" for unit, time in busy if time > 0.05 * busy[0][1]]
    yield f"Busy: {', '.join(times)}."
    each, sectors, conflicts = line_cells(work, kernel)
    mix = ", ".join(f"{op} {share:.0%}" for op, share in list(kernel.mix.items())[:8])
    yield f"A warp runs {each} instructions: {mix}."
    moved = f"DRAM moves {in_bytes(work.dram_bytes)} and the L2 {in_bytes(work.l2_bytes)}."
    conflicts = conflicts and f"{conflicts} bank conflicts in {in_count(work.shared_requests)} requests."
    yield joined(" ", moved, sectors and f"{sectors} sectors are used.", conflicts)
    yield from kernel.notes
