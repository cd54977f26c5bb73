"""The one exception that selfspec raises for bad input."""


class SelfSpecError(ValueError):
    """A fault that the user can mend. Its message names the cause and the remedy."""
