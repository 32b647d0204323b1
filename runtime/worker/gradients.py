"""Checks the editor's graph against its forward or backward graph."""

from ikun.lowering.autodiff import grad
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError
from ikun.model.ir.node import walk
from ikun.runtime.checking.gradients import check_backward
from ikun.runtime.checking.results import Outcome
from ikun.runtime.worker.jobs import CheckGradients
from ikun.runtime.worker.session import Session, Untrusted


def check(session: Session, job: CheckGradients) -> list[Outcome]:
    session.require_trust(job.trusted)
    session.elaboration.checked()
    other = grad(session.graph) if job.other is None else job.other
    try:
        nodes = walk(elaborate(other).checked().roots)
    except GraphError as error:  # its node is not one of the graph in view
        raise GraphError(f"In {other.name}: {error}") from None
    calls = frozenset(node.attr for node in nodes if node.op == "foreign") - job.trusted
    if calls and job.other is not None:
        raise Untrusted(calls)
    if job.is_backward:
        return check_backward(other, session.graph, trusted=True)
    inputs = {f"grad_{one.name}": one.node for one in session.elaboration.checked().inputs}
    return [each._replace(node=inputs[each.name]) for each in check_backward(session.graph, other, trusted=True)]
