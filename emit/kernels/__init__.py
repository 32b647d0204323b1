"""Kernel IR to the C syntax tree."""
