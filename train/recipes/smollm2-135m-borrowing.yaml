# With --init, the bundled head of SmolLM2-135M-Instruct begins to borrow, as much as the wheel has room for.
tokens: 475000
borrowed: 960
learning_rate: 0.004
epochs: 1
teacher_rows: 64
buffer_tokens: 65536
step_tokens: 2048
