"""The parts from which every schedule writes kernel IR."""
