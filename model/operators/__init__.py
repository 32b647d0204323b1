"""The operators: one record each, with its parameters, its help, and the function that types and builds it."""

from ikun.model.operators import arrays, folds, scalar, sorting, structure
from ikun.model.operators.table import OPERATORS, Operator

GROUPS = ("arithmetic", "comparison", "logic", "bits", "maths", "casts", "structure", "arrays", "folds")

__all__ = ["GROUPS", "OPERATORS", "Operator", "arrays", "folds", "scalar", "sorting", "structure"]
