"""The round, and what it stands on: the text, the tree, the cache and the base backend."""
