"""Writes a conversation for a model, knows where its turn ends, and reads its reply. Start at `templates.py`."""
