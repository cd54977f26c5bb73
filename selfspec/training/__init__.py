"""Distilling an exit head from the frozen model."""
