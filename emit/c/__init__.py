"""The C syntax tree, its printer, and how each target spells things."""
