"""What the scheduler chooses between: layouts, their predicted times, and the record of each choice."""
