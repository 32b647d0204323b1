"""What the loops of a kernel are, and how they read memory. The GPU and the CPU share it."""
