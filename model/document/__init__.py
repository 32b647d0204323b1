"""The graph as a document: its store, its file and the checks of one node."""
