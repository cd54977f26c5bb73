"""The one round, and the four protocols that it stands on."""
