"""The contact with transformers' `generate`, and what lasts from one call to the next."""
