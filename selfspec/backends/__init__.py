"""The backends that do more than the base one in `decoding/`, and the choice among them."""
