"""Writes a graph that a person would be glad to edit from a list of array expressions."""

from ikun.model.authoring.steps import Operand, Step
from ikun.model.authoring.writer import GraphWriter

__all__ = ["GraphWriter", "Operand", "Step"]
