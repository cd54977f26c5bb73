"""Ways to accept a path through a draft. Each is an Acceptor."""
