"""The backends that do more than the base one in `engine/`, and the choice among them."""
