"""Llama-shaped models with packed weights, run by the C kernel."""
