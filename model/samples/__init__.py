"""Sample inputs: the recipes that a file keeps, and the data that they give."""
