# SmolLM2-360M-Instruct in two CPU processes, which take about 14 GB together.
tokens: 2000000
exit_layers: [1]
draft_layer: true
borrowed: 0
learning_rate: 0.006
epochs: 1
teacher_rows: 96
buffer_tokens: 72000
step_tokens: 2048
