"""The operators: one record each, with its parameters, its help, and the function that types and builds it."""

from ikun.model.operators import (
    arrays,
    axes,
    bins,
    derived,
    filling,
    folds,
    indexing,
    joining,
    products,
    reductions,
    scalar,
    sorting,
    structure,
    windows,
)
from ikun.model.operators.table import OPERATORS, Operator

GROUPS = ("arithmetic", "comparison", "logic", "bits", "maths", "casts", "structure", "arrays", "folds")

__all__ = [
    "GROUPS",
    "OPERATORS",
    "Operator",
    "arrays",
    "axes",
    "bins",
    "derived",
    "filling",
    "folds",
    "indexing",
    "joining",
    "products",
    "reductions",
    "scalar",
    "sorting",
    "structure",
    "windows",
]
