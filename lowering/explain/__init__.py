"""Shows what the compiler did: each stage as text and as a graph, what a pass changed, and what the result costs."""

from ikun.lowering.explain.listing import Listing, diff
from ikun.lowering.explain.stages import listing, text

__all__ = ["Listing", "diff", "listing", "text"]
