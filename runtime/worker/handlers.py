"""How each job is done. What only some jobs need, such as NumPy and the devices, is imported by those."""

from functools import singledispatch
from typing import Any

from ikun.emit import Compiled, compile
from ikun.lowering import explain
from ikun.lowering.explain.listing import NO_ORIGINS, Listing, runs
from ikun.lowering.explain.plan_graph import plan_graph
from ikun.lowering.explain.scratch_growth import has_large_scratch, scratch_warnings
from ikun.lowering.explain.stage_graph import stage_graph
from ikun.lowering.options import sample_sizes
from ikun.lowering.pipeline import lower
from ikun.model.document.file import load
from ikun.model.elaborate import elaborate
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.operators.folds import Claim
from ikun.runtime.worker import jobs
from ikun.runtime.worker.session import Session, failure_of
from ikun.runtime.worker.wire import Failure, Job


@singledispatch
def answer(job: Job[Any], session: Session) -> object:
    raise TypeError(f"no handler for {type(job).__name__}")


@answer.register
def _compile(job: jobs.Compile, session: Session) -> jobs.Analysis:
    elaboration = session.elaboration
    types, sorts, found = elaboration.types, elaboration.sorts, list(elaboration.diagnostics)
    if any(isinstance(note, Claim) for trace in elaboration.traces for note in trace.notes):
        from ikun.model.elaborate.claims import counter_examples

        found += counter_examples(elaboration)
    codes: dict[str, jobs.Code | Failure] = {}
    for target, shown in job.shown.items():
        try:
            lowering, compiled = session.build(jobs.Build(target, job.skip, job.fixes_sizes))
            found += _scratch_warnings(session, compiled, job.skip)
        except Exception as error:
            codes[target] = failure = failure_of(error)
            if elaboration.program is not None:
                own = [Diagnostic(None, Severity.ERROR, failure.message, target)]
                found += error.diagnostics if isinstance(error, GraphError) else own
        else:
            source = Listing(compiled.source.split("\n")[:-1], compiled.origins)
            changes, steps = list(runs(shown, source.lines)), explain.summaries(lowering.stages)
            first_kernel = min((lines.start for lines in compiled.kernels.values()), default=0)
            fixed = ", ".join(f"{name} = {size:,}" for name, size in compiled.plan.signature.fixed)
            codes[target] = jobs.Code(source, changes, steps, first_kernel, fixed)
            found += [*lowering.diagnostics, *compiled.diagnostics]
    distinct = {(each.node, each.message): each for each in reversed(found)}
    return jobs.Analysis(types, sorts, list(reversed(distinct.values())), codes)


def _scratch_warnings(session: Session, compiled: Compiled, skip: frozenset[str]) -> list[Diagnostic]:
    """How scratch grows shows only with named sizes. That is a second lowering, made only if there is much scratch."""
    plan, sizes = compiled.plan, sample_sizes(session.graph)
    if plan.signature.fixed and has_large_scratch(plan):
        plan = lower(elaborate(session.graph).checked(), compiled.target, skip).result.plan
    return scratch_warnings(plan, sizes, compiled.target)


@answer.register
def _step_text(job: jobs.StepText, session: Session) -> object:
    return explain.changes(session.shown(job.build).lowering.stages, job.position)


@answer.register
def _step_graph(job: jobs.StepGraph, session: Session) -> object:
    return stage_graph(session.shown(job.build).lowering.stages, job.position)


@answer.register
def _step_rules(job: jobs.StepRules, session: Session) -> object:
    return explain.examples(session.shown(job.build).lowering.stages[job.position], job.opened)


@answer.register
def _step_costs(job: jobs.StepCosts, session: Session) -> object:
    from ikun.model.samples.data import Samples

    samples = Samples(session.graph)
    return explain.costs(session.shown(job.build).lowering.stages, samples.variables), samples.sizes


@answer.register
def _schedules(job: jobs.Schedules | jobs.TrySchedule, session: Session) -> object:
    from ikun.runtime.worker import performance

    return performance.show(session, job) if isinstance(job, jobs.Schedules) else performance.attempt(session, job)


@answer.register
def _plan_graph(job: jobs.PlanGraph, session: Session) -> object:
    from ikun.model.samples.data import Samples

    return plan_graph(session.shown(job.build).lowering.result, Samples(session.graph).variables)


@answer.register
def _export_source(job: jobs.ExportSource, session: Session) -> str:
    return compile(session.graph, job.target, sizes=sample_sizes(session.graph) if job.fixes_sizes else None).source


@answer.register
def _export_bundle(job: jobs.ExportBundle, session: Session) -> object:
    from ikun.emit.bundles import render_bundle
    from ikun.runtime.devices.reference import call_foreign

    foreign = call_foreign if session.foreign_calls() <= job.trusted else None
    sizes = sample_sizes(session.graph) if job.fixes_sizes else None
    return render_bundle(session.graph, job.kind, load(job.backward) if job.backward else None, foreign, sizes=sizes)


@answer.register
def _assemble(job: jobs.Assemble, session: Session) -> jobs.Assembled | Failure:
    from ikun.runtime import nvrtc
    from ikun.runtime.profile import sass
    from ikun.runtime.toolchain import CompileError

    if not nvrtc.available():
        return Failure('PTX needs the cuda extra, and no GPU: pip install "ikun-studio[cuda]"')
    try:
        assembly = nvrtc.assemble(f"{job.source}\n", job.architecture)
    except CompileError as error:
        return Failure(f"NVRTC refuses the source: {error}")
    origins = dict(enumerate(job.source.origins))
    if job.language == "sass":
        lines = list(sass.annotated(assembly.cubin, job.source.origins))
    else:
        lines = list(zip(assembly.ptx.splitlines(), assembly.ptx_lines))
    listing = Listing.of((text, NO_ORIGINS if line is None else origins.get(line, NO_ORIGINS)) for text, line in lines)
    resources = {
        entry: (used.registers, used.shared, used.stack, used.spill_stores)
        for entry, used in sorted(assembly.resources.items())
    }
    return jobs.Assembled(listing, [line for _, line in lines], resources, nvrtc.architectures())


@answer.register
def _estimate(job: jobs.Estimate, session: Session) -> object:
    from ikun.runtime.worker.performance import estimate

    return estimate(session, job)


@answer.register
def _check_samples(job: jobs.CheckSamples, session: Session) -> jobs.SampleFacts:
    from ikun.model.samples.data import Samples

    samples = Samples(session.graph)
    for each in samples.inputs.values():
        for field in each.fields:
            samples.field(each.name, field.path)
    return jobs.SampleFacts(samples.sizes, samples.fixed_by)


@answer.register
def _preview(job: jobs.Preview, session: Session) -> object:
    from ikun.runtime.worker.preview import preview

    session.require_trust(job.trusted)
    return preview(session, job.node, job.selection)


@answer.register
def _describe(job: jobs.Describe, session: Session) -> str:
    from ikun.runtime.worker.preview import describe

    session.require_trust(job.trusted)
    return describe(session, job.node)


@answer.register
def _value_file(job: jobs.ValueFile, session: Session) -> bytes:
    from ikun.runtime.worker.preview import value_file

    session.require_trust(job.preview.trusted)
    return value_file(session, job.preview.node, job.preview.selection, job.suffix)


@answer.register
def _thumbnails(job: jobs.Thumbnails, session: Session) -> None:
    from ikun.runtime.worker.preview import thumbnail

    is_trusted = session.foreign_calls() <= job.trusted
    for node, selection in job.nodes.items():
        session.report((node, thumbnail(session, node, selection) if is_trusted else jobs.Thumbnail("not trusted yet")))


@answer.register
def _lay_out(job: jobs.LayOut, session: Session) -> object:
    from ikun.model.editing.arrange import tidy
    from ikun.model.editing.edit import Edit

    tidy(edit := Edit(session.graph.copy(), job.level), job.ids)
    return edit.after(), edit.graph.data


@answer.register
def _check_all(job: jobs.CheckAll, session: Session) -> object:
    from ikun.runtime.worker.running import check

    session.require_trust(job.trusted)
    return check(session, job)


@answer.register
def _make_backward(job: jobs.MakeBackward, session: Session) -> object:
    from ikun.lowering.autodiff import grad

    return grad(session.graph)


@answer.register
def _check_gradients(job: jobs.CheckGradients, session: Session) -> object:
    from ikun.runtime.worker.gradients import check

    return check(session, job)


@answer.register
def _list_devices(job: jobs.ListDevices, session: Session) -> object:
    from ikun.runtime.devices import DEVICES
    from ikun.runtime.devices.choosing import first_that_builds

    devices = [jobs.DeviceInfo(each.name, each.summary, each.lacks(), each.is_fast) for each in DEVICES.values()]
    return jobs.Devices(devices, *first_that_builds(lambda device: device.name))


@answer.register
def _import(job: jobs.Import, session: Session) -> object:
    from ikun.model.importing.programs import import_source

    return import_source(job.source, job.types, {})


@answer.register
def _run(job: jobs.Run, session: Session) -> object:
    from ikun.runtime.worker.running import run

    session.require_trust(job.trusted)
    return run(session, job.device, job.skip, job.against)


@answer.register
def _tune(job: jobs.Tune | jobs.TuneByEstimate, session: Session) -> jobs.Tuned:
    from ikun.runtime.tune import Tuning, changes, tune, tune_by_estimate

    def so_far(tuning: Tuning) -> jobs.Tuned:
        choices, times = tuning.best.choices, (tuning.untuned, tuning.untuned / tuning.speedup)
        plain = [(each.node, each.kind, each.setting) for each in choices]
        words = tuning.checked, tuning.device, tuning.notice, tuning.caveat
        return jobs.Tuned(tuning.done, len(tuning.trials), *times, plain, changes(session.graph, choices), *words)

    def report(tuning: Tuning) -> None:
        session.report(so_far(tuning))

    if isinstance(job, jobs.TuneByEstimate):
        return so_far(tune_by_estimate(session.graph, job.sizes, None, job.seconds, report))
    session.require_trust(job.trusted)
    return so_far(tune(session.graph, job.device, None, job.seconds, True, report))


@answer.register
def _check_steps(job: jobs.CheckSteps, session: Session) -> None:
    from ikun.model.samples.data import Samples
    from ikun.runtime.stepcheck import check_steps

    session.require_trust(job.trusted)
    lowering, compiled = session.build(job.build)
    inputs = Samples(session.graph).arguments(each.name for each in compiled.plan.signature.inputs)
    for verdict in check_steps(lowering, job.build.target, inputs, trusted=True):
        session.report(verdict)
