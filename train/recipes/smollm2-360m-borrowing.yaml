# With --init, the bundled head of SmolLM2-360M-Instruct begins to borrow, as much as the wheel has room for.
tokens: 327680
borrowed: 1344
learning_rate: 0.004
epochs: 1
teacher_rows: 64
buffer_tokens: 65536
step_tokens: 2048
