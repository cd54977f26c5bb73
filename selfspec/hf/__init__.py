"""The bridge to transformers' `generate`."""
