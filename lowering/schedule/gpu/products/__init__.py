"""Matrix products on matrix units: alone, or with maps, row folds and a second product after them."""
