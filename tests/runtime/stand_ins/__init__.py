"""Stand-ins for what needs a GPU. Each keeps the rules of the real thing, and launches the simulators."""
