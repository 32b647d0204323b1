"""From array IR to kernels: the planner walks the host side, and hands each parallel form to a schedule."""
