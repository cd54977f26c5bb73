"""What has nothing to do with speculation: the machine, files, locks, quoting, and libraries' private names."""
