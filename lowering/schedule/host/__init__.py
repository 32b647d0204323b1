"""What the host does between kernels: buffers, checks, branches and streams."""
