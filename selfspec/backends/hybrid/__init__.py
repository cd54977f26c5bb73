"""Hybrids: models with layers that carry a state from token to token, beside attention."""
