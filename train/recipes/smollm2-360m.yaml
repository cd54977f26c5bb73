# SmolLM2-360M-Instruct in two CPU processes. On two cores this budget takes about five hours.
tokens: 2000000
exit_layers: [1]
learning_rate: 0.006
teacher_rows: 64
buffer_tokens: 36000
