"""Finds out whether a device gives right answers: `ikun doctor`, and Help > Check a Device."""
