"""From array IR to kernel IR and a launch plan."""
