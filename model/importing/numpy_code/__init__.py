"""Runs a NumPy function on symbolic arrays."""
