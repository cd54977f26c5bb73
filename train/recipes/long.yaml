# For a million tokens or more on a CPU: smaller steps, and a larger buffer.
tokens: 1000000
learning_rate: 0.004
# More rows share each reading of the weights, and a larger buffer cuts fewer texts short.
teacher_rows: 96
buffer_tokens: 65536
