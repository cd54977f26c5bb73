"""In a training run the frozen model writes text, and heads learn to predict it."""
