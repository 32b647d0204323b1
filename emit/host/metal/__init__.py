"""What the Metal hosts need of a Mac, and MLX's host."""
