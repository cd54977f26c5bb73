"""What rounds cost on this machine, and which shapes pay."""
