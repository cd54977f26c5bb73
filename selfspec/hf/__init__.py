"""A transformers model taken apart: its parts, its weights, and changes to them."""
