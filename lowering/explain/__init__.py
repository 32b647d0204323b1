"""Shows what the compiler did: each stage as text and as a graph, what a pass changed, and what the result costs."""

from ikun.lowering.explain.cost import Cost
from ikun.lowering.explain.listing import Listing, diff
from ikun.lowering.explain.stages import changes, costs, examples, summaries, text

__all__ = ["Cost", "Listing", "changes", "costs", "diff", "examples", "summaries", "text"]
