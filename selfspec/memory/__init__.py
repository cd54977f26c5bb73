"""What one call leaves for the next: the states of its text, and its answer as a source of drafts."""
