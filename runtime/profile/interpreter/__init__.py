"""Runs the machine code of one block on NumPy, to learn what its warps issue and which addresses they touch."""
