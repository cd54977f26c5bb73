# SmolLM2-1.7B-Instruct. Its teacher costs 13 times that of the 135M model, so this budget wants a GPU.
#   selfspec train --model HuggingFaceTB/SmolLM2-1.7B-Instruct --recipe train/recipes/smollm2-1.7b.yaml
# On a CPU, add --minutes 30 --exit-layers 1 for a first head.
tokens: 2000000
exit_layers: [1, 2]
vocabulary: 8192
prompt_tokens: 384
epochs: 3
