"""Estimates a graph's time on an H100 from its machine code. docs/profiler.md says how far to trust it."""
