"""What a caller may fix when compiling: sizes, the GPU's architecture, and what a failed check does."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Literal, get_args

from ikun.lowering.target import ARCHITECTURES
from ikun.model.errors import GraphError, did_you_mean

if TYPE_CHECKING:  # importing networkx takes longer than `ikun devices` runs
    from ikun.model.document.graph import Graph

Checks = Literal["wait", "assert"]
_LARGEST_SIZE = 1 << 48  # no machine holds so many elements


@dataclass(frozen=True)
class Options:
    """Only CUDA has architectures and device-side assertions. The other targets ignore `arch` and `checks`."""

    sizes: Mapping[str, int] | None = None  # `{}` is "all fixed" for a graph that has none
    arch: int = 0  # 80 for sm_80
    checks: Checks = "wait"
    realigns: bool = True  # with all sizes fixed: copy an unaligned input. Otherwise take every input to be unaligned


DEFAULTS = Options()


def options_for(
    graph: "Graph", sizes: Mapping[str, int] | None = None, arch: str | None = None, checks: str = "wait"
) -> Options:
    """From a user's arguments. A wrong one is a GraphError."""
    if arch is not None and not (isinstance(arch, str) and arch in ARCHITECTURES):
        raise GraphError(f"There is no architecture {arch!r}. The architectures are {', '.join(ARCHITECTURES)}.")
    if checks not in get_args(Checks):
        raise GraphError(f"checks must be 'wait' or 'assert', not {checks!r}.")
    fixed = None if sizes is None else _checked_sizes(graph, sizes)
    return Options(fixed, ARCHITECTURES.get(arch or "", 0), "assert" if checks == "assert" else "wait")


def sample_sizes(graph: "Graph", read_data: bool = True) -> dict[str, int]:
    """The sizes of the graph's samples. With `read_data`, those that listed values and files give are included."""
    from ikun.model.samples.recipes import inputs_of, sizes_of

    try:
        inputs = inputs_of(graph)
        if not read_data or not any(each.recipe(field).is_given for each in inputs.values() for field in each.fields):
            return sizes_of(graph, inputs)
        from ikun.model.samples.data import Samples

        return Samples(graph).sizes
    except GraphError:  # a wrong sample is no fault of the code, and whatever reads the samples reports it
        return {}


def _checked_sizes(graph: "Graph", sizes: Mapping[str, int]) -> dict[str, int]:
    from ikun.model.samples.recipes import inputs_of

    if not isinstance(sizes, Mapping):
        raise GraphError(f"sizes must be a dict, such as {{'n': 1024}}, not {sizes!r}.")
    inputs = inputs_of(graph)
    limits = {name: _LARGEST_SIZE for each in inputs.values() for name in each.type.size_names()}
    for name, each in inputs.items():
        field = each.fields[0]
        if not field.path and not field.sizes and field.dtype.is_integer:
            limits[name] = min(field.dtype.highest, _LARGEST_SIZE)
    for name, size in sizes.items():
        if name not in limits:
            likely = did_you_mean(str(name), limits)
            listed = f"The sizes are {', '.join(limits)}." if limits else "This graph has no sizes."
            raise GraphError(f"There is no size {name!r}. {f'Did you mean {likely!r}?' if likely else listed}")
        if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= size <= limits[name]:
            raise GraphError(f"The size {name} must be a whole number from 0 to {limits[name]}, not {size!r}.")
    return {name: int(size) for name, size in sizes.items()}
