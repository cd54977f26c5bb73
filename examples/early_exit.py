"""Early-exit decoding in plain PyTorch: the whole idea of selfspec, with none of what makes it fast.

    python examples/early_exit.py "Explain tides to a child."

The model's first layers and an exit head draft a few tokens. The other layers verify them in one pass, from the states
that drafting has left. The text is the model's own greedy one. docs/early-exit.md explains each step.
"""

import copy
import json
import sys
from importlib.resources import files

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXIT = 2  # layers that run on a draft
ADAPTER = files("selfspec") / "adapter/bundled/SmolLM2-135M-Instruct"
HEAD = ADAPTER / f"exit-{EXIT}/adapter_model.safetensors"
DRAFT_LENGTH = 3


class EarlyExit:
    def __init__(self, model):
        self.model = model.model
        self.lm_head = model.lm_head
        self.cache = {}  # each layer's keys and values, shared by drafting and verifying

        # This head is a matrix, and then the model's own last layer with a LoRA added.
        stored = {name.removeprefix("base_model.model."): value.float() for name, value in load_file(HEAD).items()}
        self.fuse = stored["fuse.weight"]
        self.draft_layer = copy.deepcopy(self.model.layers[-1])
        self.draft_layer.self_attn.layer_idx = len(self.model.layers)  # its own place in the cache
        for name, part in self.draft_layer.named_modules(prefix="twin"):
            if isinstance(part, torch.nn.Linear):
                part.weight.data += stored[f"{name}.lora_B.weight"] @ stored[f"{name}.lora_A.weight"]

        # It also borrows a few of the late layers' heads of attention, whose queries another matrix guesses.
        layers = json.loads((ADAPTER / "selfspec_config.json").read_text())["exits"][0]["borrowed"]
        self.borrowed = [(each["layer"], head) for each in layers for head in each["key_heads"]]
        lora = stored["attention.query.lora_B.weight"] @ stored["attention.query.lora_A.weight"]
        self.query = stored["attention.query.weight"] + lora
        self.centre = stored["attention.centre"]
        self.gain = stored["attention.gain"]

    def update(self, keys, values, layer, *unused, **more):
        """A layer calls this on its cache. Writing at `start` drops whatever a rejected draft has left there."""
        old_keys, old_values = self.cache.get(layer, (keys, values))
        keys = torch.cat([old_keys[:, :, : self.start], keys], dim=2)
        values = torch.cat([old_values[:, :, : self.start], values], dim=2)
        self.cache[layer] = (keys, values)
        return keys, values

    def run(self, layers, states, start):
        """Takes the states of the tokens from position `start` on through some layers."""
        self.start = start
        end = start + len(states)
        hidden = states[None]
        rotations = self.model.rotary_emb(hidden, torch.arange(start, end)[None])
        mask = torch.full((1, 1, len(states), end), -torch.inf).triu(start + 1)
        for layer in layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=rotations, cache=self)
        return hidden[0]

    def run_early_layers(self, tokens, start):
        states = self.run(self.model.layers[:EXIT], self.model.embed_tokens(torch.tensor(tokens)), start)
        self.exits = torch.cat([self.exits[:start], states])

    def run_late_layers(self, start):
        """Goes on from the exit states, so no token meets a layer twice."""
        states = self.run(self.model.layers[EXIT:], self.exits[start:], start)
        self.finals = torch.cat([self.finals[:start], states])

    def borrow_attention(self, states, start, root):
        """Reads the model's cache before the root, since no later token has been through the late layers."""
        positions = torch.arange(start, start + len(states))
        keys = torch.stack([self.cache[layer][0][:, head, :root] for layer, head in self.borrowed], dim=1)
        values = torch.stack([self.cache[layer][1][:, head, :root] for layer, head in self.borrowed], dim=1)
        queries = F.linear(states, self.query).view(1, len(states), -1, keys.shape[-1]).transpose(1, 2)
        queries, _ = apply_rotary_pos_emb(queries, queries, *self.model.rotary_emb(states, positions[None]))
        sees = torch.arange(root) < positions.clamp(min=1)[:, None]
        found = F.scaled_dot_product_attention(queries, keys, values, sees, enable_gqa=True)
        return (found[0].transpose(0, 1).flatten(1) - self.centre) * self.gain

    def run_head(self, start, root):
        """Guesses the newest token's final state, from its exit state and both states of the token before it."""
        finals_before = F.pad(self.finals, (0, 0, 1, 0))
        exits_before = F.pad(self.exits[:-1], (0, 0, 1, 0))
        inputs = torch.stack([self.exits, finals_before, exits_before], dim=1)[start:]
        directions = F.rms_norm(inputs, inputs.shape[-1:], eps=1e-6)
        found = self.borrow_attention(directions[:, :2].flatten(1), start, root)
        fused = F.linear(torch.cat([directions.flatten(1), found], dim=1), self.fuse)
        guesses = self.run([self.draft_layer], fused, start)
        self.finals = torch.cat([self.finals, guesses[-1:]])  # it stands in until the token is verified

    def pick(self, start):
        """Returns the likeliest token after each position from `start` on."""
        return self.lm_head(self.model.norm(self.finals[start:])).argmax(-1).tolist()

    @torch.no_grad()
    def rounds(self, prompt):
        """Yields each round's draft, and the tokens that the round adds to the text."""
        self.exits = self.finals = torch.empty(0, self.fuse.shape[0])
        self.run_early_layers(prompt, 0)
        self.run_late_layers(0)
        text = prompt + self.pick(len(prompt) - 1)
        yield [], text[-1:]
        seen = 0  # the head has had the true states of so many tokens
        while True:
            root = len(text) - 1  # the last token's position. No layer has run it yet.
            self.finals = self.finals[:root]
            self.run_early_layers(text[-1:], root)
            draft = []
            for position in range(root, root + DRAFT_LENGTH):
                self.run_head(position if draft else seen, root)
                draft += self.pick(position)
                self.run_early_layers(draft[-1:], position + 1)
            seen = root + 1

            self.run_late_layers(root)
            picks = self.pick(root)
            accepted = 0
            while accepted < len(draft) and draft[accepted] == picks[accepted]:
                accepted += 1
            new = picks[: accepted + 1]  # the model's own pick follows the accepted tokens
            text += new
            yield draft, new


def main(question, max_new_tokens=100):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    pieces = []
    answer = []
    for _, new in EarlyExit(model).rounds(prompt):
        if tokenizer.eos_token_id in new:
            new = new[: new.index(tokenizer.eos_token_id) + 1]
        pieces.append(tokenizer.decode(new, skip_special_tokens=True))
        answer += new
        if answer[-1] == tokenizer.eos_token_id or len(answer) >= max_new_tokens:
            break
    print("|".join(pieces))
    print(f"{len(answer)} tokens in {len(pieces)} passes through the late layers. A bar ends each round.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "Explain tides to a child.")
