"""The panes that show what becomes of the graph: its passes, its code, its values and its runs."""
