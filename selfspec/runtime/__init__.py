"""Running slices of a model's layers fast, over one cache."""
