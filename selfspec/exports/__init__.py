"""What other programs load: a whole model with its head, or an EAGLE-3 head alone. Each is read back and checked."""
