"""Prints a launch plan as host code."""
