"""The round, and its bridge to transformers' generate."""
