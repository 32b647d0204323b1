"""Checks a built graph against the interpreter or the user's own function, in every entry point that it has."""
