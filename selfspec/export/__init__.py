"""Exports are folders and files for other programs. Each is read back before it takes its name."""
