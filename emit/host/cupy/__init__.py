"""CuPy's arrays and raw kernels."""
