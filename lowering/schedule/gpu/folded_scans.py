"""A fold of a scan along each row, such as the weights along a ray. The scan is folded as it goes, and never stored."""

from collections.abc import Callable

from ikun.lowering.analysis.forms import evaluated, streamed_scan
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.analysis.scans import Scan
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.thread_codegen import may_not_end
from ikun.lowering.schedule.gpu.scans import by_groups, has_few_rows
from ikun.lowering.trace import Rule

_FOLDED = Rule("fold as it is scanned", "A row's scan goes straight into the folds that read it, and is never stored.")


def folded_scans(job: Job, apart: Callable[[], None]) -> None:
    """Plans maps for which `folds_a_scan` holds. `apart` plans them for the sizes that this does not suit."""
    host, domain = job.host, Domain(job)
    folds = [fold for fold in domain.folds if fold.op == "reduce"]
    var = host.b.var(folds[0].args[0].extent)
    elements = [host.rebound(fold, var).args[2] for fold in folds]
    alike = all(fold.args[0].extent is var.extent for fold in folds) and host.knows(var.extent)
    found = streamed_scan(host.placement, elements, var, host.has) if alike else None
    rest = evaluated(
        host.placement, [*domain.elements, *(f.args[1] for f in folds)], lambda n: n in folds or host.has(n)
    )
    if not found or found[0] in rest or may_not_end(host, domain.elements):
        apart()
        return
    scan = Scan(found[0], var, elements, found[1], rows=domain, folds=folds)

    def together() -> None:
        host.log.fired(_FOLDED, job.origins)
        by_groups(job, domain, scan)

    host.either(has_few_rows(host, domain, scan), apart, together)
