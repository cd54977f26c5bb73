# The form of the bundled head of SmolLM2-135M-Instruct. `long.yaml` carries it on.
tokens: 120000
exit_layers: [2]
draft_layer: true
borrowed: 0
