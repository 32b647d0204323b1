"""`ikun check`, `ikun lower` and `ikun emit`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import typer

from ikun import assets
from ikun.cli.arguments import Fixed, check_output
from ikun.cli.qt import NO_SCREEN
from ikun.cli.terminal import complain, say, table
from ikun.emit import compile
from ikun.lowering import pipeline
from ikun.lowering.explain.scratch_growth import scratch_warnings
from ikun.lowering.options import sample_sizes
from ikun.lowering.target import TARGETS
from ikun.model.document.file import load, write_file
from ikun.model.document.graph import Graph
from ikun.model.elaborate import elaborate
from ikun.model.elaborate.generic import elaborate_variants, naming_types
from ikun.model.errors import Diagnostic, GraphError, RunError, Severity


def _lines(diagnostics: Iterable[Diagnostic]) -> list[str]:
    return [f"{diagnostic.severity}: {diagnostic}" for diagnostic in dict.fromkeys(diagnostics)]


def check(file: Path, target: str | None) -> None:
    """With no target named, one that refuses the graph is a warning, as long as another takes it."""
    from ikun.model.elaborate.claims import counter_examples

    elaboration = elaborate(graph := load(file))
    say(_lines(found for found in elaboration.diagnostics if found.severity is not Severity.ERROR))
    variants = elaborate_variants(graph)
    say(_lines(counter_examples(elaboration)))
    accepted: list[str] = []
    refusals: list[Diagnostic] = []
    for name in [target] if target else TARGETS:
        findings: list[Diagnostic] = []
        for types, _, program in variants:
            try:
                with naming_types(types):
                    lowering = pipeline.lower(program, name)
                findings += [*lowering.diagnostics, *scratch_warnings(lowering.result.plan, sample_sizes(graph), name)]
                accepted += [name] * (name not in accepted)
            except GraphError as error:
                refusals += error.diagnostics
        say(_lines(findings))
    if not accepted:
        raise GraphError(refusals)
    say(_lines(replace(found, severity=Severity.WARNING) for found in refusals))
    say([f"{file} compiles for {', '.join(accepted)}"])


def emit(graph: Graph, target: str, output: Path | None, fixed: Fixed) -> None:
    check_output(output, graph)
    compiled = compile(graph, target, **fixed.keywords(graph))
    source = compiled.source.encode(errors="replace")
    if output:
        write_file(output, source)
    else:
        sys.stdout.buffer.write(source)
        sys.stdout.flush()
    complain(_lines(found for found in compiled.diagnostics if found.severity is Severity.WARNING))


def show_without_screen(file: Path | None) -> None:
    """In place of the editor: the CUDA of the example that it would open."""
    if file:
        raise RunError(f"{NO_SCREEN}. `ikun emit FILE --target cuda` prints a graph's source; see also ikun --help")
    emit(load(Path(assets.__file__).with_name("examples") / "softmax.ikun.json"), "cuda", None, Fixed())
    command = Path(sys.executable).with_name("ikun")
    complain(["", f"That is the CUDA of the softmax example. It is shown here because {NO_SCREEN}."])
    complain([f"All else works without one: see {command if command.exists() else 'ikun'} --help"])


def lower(
    graph: Graph, target: str, after: str | None, skip: Sequence[str], verify: bool, trust: bool, fixed: Fixed
) -> None:
    from ikun.lowering import explain

    _require_among("--after", [after] if after else [], ["elaborate", *(step.name for step in pipeline.PASSES)])
    _require_among("--skip", skip, [step.name for step in pipeline.PASSES if step.optional])
    lowering = pipeline.lower(elaborate(graph).checked(), target, skip, verify, fixed.options(graph))
    if after:
        say(explain.text(next(stage.state for stage in lowering.stages if stage.name == after)).splitlines())
    else:
        say(_report(graph, lowering))
    if verify:
        _verify(graph, lowering, target, trust)


def _require_among(option: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}.", param_hint=option)


def _report(graph: Graph, lowering: pipeline.Lowering) -> Iterator[str]:
    from ikun.lowering import explain
    from ikun.lowering.explain.schedules import schedule_lines, schedules
    from ikun.lowering.explain.units import in_bytes, in_count, in_seconds
    from ikun.model.samples.data import Samples

    samples, summaries = Samples(graph), explain.summaries(lowering.stages)
    rows = [("pass", "effect", "time", "launches", "moved", "operations", "scratch")]
    for step, cost in zip(summaries, explain.costs(lowering.stages, samples.variables)):
        operations = "" if step.has_kernels else in_count(cost.operations)
        amounts = (in_count(cost.launches), in_bytes(cost.bytes), operations, in_bytes(cost.scratch))
        rows.append((step.name, step.effect, in_seconds(step.seconds), *amounts))
    if samples.sizes:
        yield f"Costs are for {', '.join(f'{name} = {size:,}' for name, size in samples.sizes.items())}."
    yield from table(rows, numbers=range(2, 7))
    for schedule in schedules(lowering.stages, samples.variables):
        yield from ["", *schedule_lines(schedule)]
    for step in summaries:
        if step.rules or step.remarks:
            yield from ["", f"{step.name}: {step.summary}"]
            yield from (f"  {count:>3} x {rule.name}: {rule.explanation}" for rule, count in step.rules.items())
            for origins, message in step.remarks:
                yield f"  not done{' at ' if origins else ''}{', '.join(sorted(origins)[:4])}: {message}"


def _verify(graph: Graph, lowering: pipeline.Lowering, target: str, trust: bool) -> None:
    from ikun.model.samples.data import Samples
    from ikun.runtime.stepcheck import check_steps, conclusion

    inputs = Samples(graph).arguments(one.name for one in lowering.result.plan.signature.inputs)
    verdicts = []
    for verdict in check_steps(lowering, target, inputs, trust):
        verdicts.append(verdict)
        if not verdict.ok:
            raise RunError(f"after {verdict.stage}: {verdict.message}")
    complain([conclusion(verdicts)])
