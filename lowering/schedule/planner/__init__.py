"""Decides what each kernel computes, and what the host does between launches."""
