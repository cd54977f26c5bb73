"""Proposing a tree of likely next tokens."""
