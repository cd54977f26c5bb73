# With --init and --data, a head that is good already adapts to real prompts.
tokens: 450000
learning_rate: 0.003
epochs: 1
teacher_rows: 64
buffer_tokens: 65536
step_tokens: 2048
