"""The `ikun` command."""
