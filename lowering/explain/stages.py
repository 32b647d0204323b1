"""The program after any pass, as text."""

from ikun.lowering.explain.array_text import program_listing
from ikun.lowering.explain.listing import Listing
from ikun.lowering.explain.plan_text import plan_lines
from ikun.lowering.trace import State
from ikun.model.ir.program import Program


def listing(state: State) -> Listing:
    if isinstance(state, Program):
        return program_listing(state)
    return Listing.of(plan_lines(state.plan))


def text(state: State) -> str:
    return str(listing(state))
