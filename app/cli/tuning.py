"""`ikun tune`."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ikun.cli.arguments import check_output, load_graph
from ikun.cli.array_files import read_inputs
from ikun.cli.profiling import named_numbers
from ikun.cli.terminal import complain, say, table
from ikun.lowering.explain.units import in_seconds
from ikun.model.document.file import dumps, load, write_file
from ikun.model.errors import GraphError
from ikun.runtime.tune import Tuning, changes, tune, tune_by_estimate


def run(
    file: Path,
    on: str | None,
    inputs: Path | None,
    sizes: Sequence[str],
    types: Sequence[str],
    budget: float,
    output: Path | None,
    in_place: bool,
    trust: bool,
    estimate: bool,
) -> None:
    original, graph = load(file), load_graph(file, types, None if estimate else sizes)
    check_output(output, graph, inputs)
    given = read_inputs(inputs, graph) if inputs else None
    as_read, console = dumps(original), Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting from the graph as it is", total=1)

        def show(state: Tuning) -> None:
            bar.update(task, completed=state.done, description=f"{len(state.trials)} tried, {state.speedup:.2f}x")

        if estimate:
            tuning = tune_by_estimate(graph, named_numbers(sizes), given, budget, show)
        else:
            tuning = tune(graph, on, given, budget, trust, show)
    complain([tuning.notice] if tuning.notice else [])
    complain(f"left out {', '.join(map(str, each.choices))}: {each.fault}" for each in tuning.trials if each.fault)
    say([*table(_summary(tuning)), *(["", tuning.caveat] if tuning.caveat else [])])
    if not tuning.best.choices:
        say(["", "Nothing beat the graph as it is, so nothing was written."])
        return
    say(["", *map(str, tuning.best.choices), ""])
    if not output and not in_place:
        say(["Nothing was written. Add these nodes in the editor, or run again with -o NEW.ikun.json or --in-place."])
        return
    original.apply(changes(original, tuning.best.choices))
    if not output and dumps(load(file)) != as_read:
        raise GraphError(f"{file} was edited during the search, so it is not overwritten")
    write_file(output or file, dumps(original).encode("utf-8", "backslashreplace"))
    say([f"Wrote {output or file}."])


def _summary(tuning: Tuning) -> list[tuple[str, str]]:
    rows = [
        ("device", tuning.device),
        ("tried", f"{len(tuning.trials)} schedules"),
        *([("checked against", tuning.checked)] if tuning.checked else []),
        ("as it is", in_seconds(tuning.untuned)),
    ]
    if tuning.best.choices and tuning.best.seconds:
        rows.append(("tuned", f"{in_seconds(tuning.best.seconds)}, {tuning.speedup:.2f} times as fast"))
    return rows
