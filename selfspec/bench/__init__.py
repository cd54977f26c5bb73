"""Timing selfspec beside its peers."""
