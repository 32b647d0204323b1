"""Writes terms as the nodes and Formulas of a graph, in the operators that one would use by hand."""
