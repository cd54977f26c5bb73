"""These helpers know nothing of speculation: the machine, files, locks, quoting, and libraries' private names."""
