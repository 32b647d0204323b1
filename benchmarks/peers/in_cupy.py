"""CuPy, where it has a kernel of its own for the whole workload. NumPy's functions dispatch to those."""

from peers.in_numpy import column_sum, cumsum, dot, histogram

__all__ = ["column_sum", "cumsum", "dot", "histogram"]


def keep_positive(x):
    return x[x > 0]
