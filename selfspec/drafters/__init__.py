"""Sources of drafts. Each is a Drafter."""
