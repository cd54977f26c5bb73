"""Dense models with packed weights, run by the C kernel."""
