# The bundled head of SmolLM2-360M-Instruct, for two CPU processes.
minutes: 32
exit_layers: [1]
learning_rate: 0.006
teacher_rows: 64
buffer_tokens: 36000
