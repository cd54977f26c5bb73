"""This folder finds and loads models, fine-tunes and GGUF files: whole, or with an error that names the cause."""
