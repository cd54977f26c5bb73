# For a million tokens or more on a CPU: fresh text in place of a second epoch, and smaller steps.
tokens: 1000000
epochs: 1
learning_rate: 0.004
