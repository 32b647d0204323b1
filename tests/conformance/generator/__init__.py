"""Random well-typed graphs, and the comparison of all that runs them. `python -m tests.conformance.generator -h`."""
