"""Drafters guess the next tokens, with a head or by n-gram lookup, and a planner sizes each round's draft."""
