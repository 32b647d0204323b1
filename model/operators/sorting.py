"""The operators that put elements in order."""
