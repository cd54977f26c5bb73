# For a million tokens or more on a CPU: fresh text in place of a second epoch, and smaller steps.
epochs: 1
learning_rate: 0.004
