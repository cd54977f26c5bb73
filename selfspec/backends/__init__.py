"""Ways to run a model. Each is a Backend."""
