"""From what a few blocks did to the time of the whole grid on an H100."""
