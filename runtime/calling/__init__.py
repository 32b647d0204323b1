"""What a call does on every device: the arguments' checks and layout, and the host that runs the launch plan."""
