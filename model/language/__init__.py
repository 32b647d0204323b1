"""What can be written: node kinds, types and formulas, and the values that they elaborate to."""
