"""Graphs from code: NumPy functions and PyTorch modules."""
