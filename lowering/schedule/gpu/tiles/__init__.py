"""GPU schedules that work a tile at a time, for maps whose elements share loads or read across the grain."""
