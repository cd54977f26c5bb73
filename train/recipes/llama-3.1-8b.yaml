# Llama-3.1-8B in bf16 on one 24 GB GPU. It has never run on one, but docs/training.md has its counted memory.
#   selfspec train --model meta-llama/Llama-3.1-8B-Instruct --recipe train/recipes/llama-3.1-8b.yaml
tokens: 4000000
exit_layers: [1, 2]
rank: 128
borrowed: 0  # its regressions would not fit beside the model
vocabulary: 16384
prompt_tokens: 256
answer_tokens: 192
teacher_rows: 48
step_tokens: 2048
buffer_tokens: 131072
