"""Loads a base model and its tokenizer in the fastest set-up, whole, or with an error that names the cause."""
