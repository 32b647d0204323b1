"""The devices that compile and run a graph."""
