"""How a GPU's threads share each shape of work."""
