"""Expands a Formula to nodes, and collapses nodes to a Formula. Both keep the value, and give a graph's changes."""

from ikun.model.editing.refactor.collapse import collapse_to_formula
from ikun.model.editing.refactor.expand import expand_formula

__all__ = ["collapse_to_formula", "expand_formula"]
