# This trains the EAGLE-3 head for SmolLM2-135M-Instruct that docs/engines.md checks in llama-server.
head: eagle3
tokens: 500000
taps: [2, 22, 29]
learning_rate: 0.005
teacher_rows: 96
