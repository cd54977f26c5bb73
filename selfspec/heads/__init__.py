"""A head guesses the model's next tokens. Each kind has a file here, and `kinds.py` lists them."""
