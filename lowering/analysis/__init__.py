"""Questions about array IR that the passes and the schedules share."""
