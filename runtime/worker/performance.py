"""The jobs that have sizes of their own: the profile, each kernel's schedule, and the trial of another."""

import contextlib
from collections.abc import Mapping

from ikun.emit import Compiled, compile_program
from ikun.lowering.explain.listing import Listing
from ikun.lowering.explain.schedules import schedules
from ikun.lowering.options import Options
from ikun.model.document.graph import Graph
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, RunError
from ikun.runtime.profile.full_size import full_sizes
from ikun.runtime.profile.inputs import Inputs
from ikun.runtime.profile.profiling import profile_compiled
from ikun.runtime.profile.results import Profile
from ikun.runtime.tune import Choice, changes, site_of
from ikun.runtime.worker.jobs import Build, Estimate, Schedules, SchedulesAt, Tried, TrySchedule
from ikun.runtime.worker.session import Session


def _compiled(graph: Graph, build: Build, sizes: Mapping[str, int]) -> Compiled:
    options = Options(sizes if build.fixes_sizes else None)
    return compile_program(elaborate(graph).checked(), build.target, build.skip, options=options)


def estimate(session: Session, job: Estimate) -> Profile:
    graph, (lowering, compiled) = session.graph, session.build(Build("cuda", job.skip))
    sizes = {**full_sizes(graph, lowering), **job.sizes}
    if job.fixes_sizes:
        compiled = _compiled(graph, Build("cuda", job.skip, True), Inputs(graph, compiled.plan, sizes, {}).sizes)
    return profile_compiled(graph, compiled, sizes)


def show(session: Session, job: Schedules) -> SchedulesAt:
    lowering, compiled = session.shown(job.build)
    given = Inputs(session.graph, compiled.plan, job.sizes, {})
    if job.sizes and job.build.fixes_sizes:
        lowering = _compiled(session.graph, job.build, given.sizes).lowering or lowering
    return SchedulesAt(schedules(lowering.stages, given.variables), given.named)


def attempt(session: Session, job: TrySchedule) -> Tried:
    """The source comes first, as progress. The estimates take longer."""
    graph, edited = session.graph, session.graph.copy()
    given = Inputs(graph, session.build(job.build).compiled.plan, job.sizes, {})
    if (site := site_of(graph, session.elaboration, job.origins)) is None:
        raise GraphError("This kernel computes no node that a Scheduled node could follow.")
    edited.apply(edit := changes(graph, [Choice(site, "Scheduled", job.name)]))
    before, after = (_compiled(each, job.build, given.sizes) for each in (graph, edited))
    assert after.lowering is not None
    taken = (each for each in schedules(after.lowering.stages, given.variables) if each.origins & job.origins)
    if job.name not in (option.name for each in taken for option in each.options[:1]):
        raise GraphError(f"The compiler cannot give this kernel the schedule “{job.name}” at these sizes.")
    first_kernel = min(lines.start for lines in after.kernels.values())
    tried = Tried(edit, Listing(after.source.split("\n")[:-1], after.origins), first_kernel)
    if job.build.target == "cuda":
        session.report(tried)
        with contextlib.suppress(RunError):  # the profiler is not installed, or refuses a kernel
            now, then = (profile_compiled(graph, each, job.sizes).microseconds / 1e6 for each in (before, after))
            return tried._replace(estimates=(now, then))
    return tried
