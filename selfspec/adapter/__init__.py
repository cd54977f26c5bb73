"""The exit head and its files."""
