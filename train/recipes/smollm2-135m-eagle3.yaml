# The EAGLE-3 head that docs/engines.md measures, for SmolLM2-135M-Instruct.
head: eagle3
tokens: 500000
taps: [2, 22, 29]
learning_rate: 0.005
teacher_rows: 96
