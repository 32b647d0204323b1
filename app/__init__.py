"""IKun Studio: GPU kernels from node graphs."""
