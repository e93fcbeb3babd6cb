"""Every socket, process and loop."""
