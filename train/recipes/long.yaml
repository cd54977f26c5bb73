# For a million tokens or more on a CPU: fresh text in place of a second epoch, and smaller steps.
tokens: 1000000
epochs: 1
learning_rate: 0.004
# More rows share each reading of the weights, and a larger buffer cuts fewer texts short.
teacher_rows: 96
buffer_tokens: 65536
