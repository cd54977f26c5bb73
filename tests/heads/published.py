"""Writes heads with random weights in others' layouts, and computes their logits with transformers' own layers."""

import json
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache

from tests import tiny

WIDTH = tiny.SIZES["hidden_size"]
LAYER = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rms_norm_eps": 1e-3,
    "vocab_size": tiny.VOCABULARY,
    "max_position_embeddings": 512,
}
DRAFTED = torch.arange(3, tiny.VOCABULARY, 2)  # the tokens of a smaller vocabulary


@contextmanager
def any_head_passes():
    """Random weights guess no better than chance."""
    with mock.patch.multiple("selfspec.adapter.audition", SURE=-100, TOKENS=4):
        yield


def randomized(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data = 1 + 0.2 * torch.randn_like(weight) if weight.ndim == 1 else torch.randn_like(weight) / 6
    return module.eval().requires_grad_(False)


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def nested(architecture, layer, **settings):
    return {"architectures": [architecture], "transformer_layer_config": layer, **settings}


def own_vocabulary(tokens):
    offered = torch.zeros(tiny.VOCABULARY, dtype=torch.bool).index_fill_(0, tokens, True)
    return {"d2t": tokens - torch.arange(len(tokens)), "t2d": offered}


def states_of(base, text):
    return base(torch.tensor([text]), output_hidden_states=True).hidden_states


class Eagle3(nn.Module):
    """A Llama's or a Qwen3's layer, whose attention takes twice the width."""

    tokens = DRAFTED

    def __init__(self, layer, taps, **options):
        super().__init__()
        self.taps, self.options = taps, options
        config = AutoConfig.for_model(**json.loads(json.dumps(layer)), attn_implementation="sdpa")
        config.bos_token_id = config.eos_token_id = None
        stock = AutoModel.from_config(config)
        self.layers, self.norm, self.rotary = stock.layers, stock.norm, stock.rotary_emb
        first = self.layers[0]
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(first.self_attn, name)
            setattr(first.self_attn, name, nn.Linear(2 * WIDTH, narrow.out_features, narrow.bias is not None))

        def norm(width):
            return type(self.norm)(width, config.rms_norm_eps)

        first.hidden_norm = norm(WIDTH)
        self.input_norm = norm(len(taps) * WIDTH) if options.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(norm(WIDTH) if options.get("fc_norm") else nn.Identity() for _ in taps)
        self.fc = nn.Linear(len(taps) * WIDTH, WIDTH, bias=False)
        self.lm_head = nn.Linear(WIDTH, len(DRAFTED), bias=False)
        randomized(self)

    def tensors(self, layer="layers.0."):
        found = {name.replace("layers.0.", layer): tensor for name, tensor in self.state_dict().items()}
        return found | own_vocabulary(DRAFTED)

    def logits(self, base, text, drafts):
        """Returns those after the text, and after each of the drafts that follow it."""
        states, layer = states_of(base, text[:-1]), self.layers[0]
        before = torch.cat([norm(states[tap]) for norm, tap in zip(self.fc_norm, self.taps, strict=True)], -1)
        before = self.fc(self.input_norm(before))
        found = []
        for count in range(len(drafts) + 1):
            embedded = base.get_input_embeddings()(torch.tensor([text[1:] + drafts[:count]]))
            normed = layer.hidden_norm(before)
            both = torch.cat([layer.input_layernorm(embedded), normed], -1)
            turns = self.rotary(both, torch.arange(both.shape[1])[None])
            hidden = layer.self_attn(both, position_embeddings=turns, attention_mask=None)[0]
            hidden = hidden + (normed if self.options.get("norm_before_residual") else before)
            hidden = (hidden + layer.mlp(layer.post_attention_layernorm(hidden)))[:, -1:]
            found.append(self.lm_head(self.norm(hidden))[0, 0])
            before = torch.cat([before, self.norm(hidden) if self.options.get("norm_output") else hidden], 1)
        return torch.stack(found)


class Block(nn.Module):
    """transformers' own class of DFlash head, which has other names for two of its tensors."""

    def __init__(self, layer, taps, first_guess, rank=0, tokens=None, sight=(None, False)):
        super().__init__()
        sizes = {name: value for name, value in layer.items() if name in LAYER or name == "num_hidden_layers"}
        config = transformers.MuseGlimmerAssistantConfig(
            **sizes, target_layer_ids=taps, rope_parameters={"rope_type": "default", "rope_theta": 1e4}
        )
        self.stock = transformers.MuseGlimmerAssistantModel(config)
        self.taps, self.first_guess, self.sight = taps, first_guess, sight
        self.tokens = torch.arange(tiny.VOCABULARY) if tokens is None else tokens
        self.lm_head = None if tokens is None else nn.Linear(WIDTH, len(tokens), bias=False)
        self.markov_head = nn.ModuleDict()
        if rank:
            self.markov_head["markov_w1"] = nn.Embedding(tiny.VOCABULARY, rank)
            self.markov_head["markov_w2"] = nn.Linear(rank, len(self.tokens), bias=False)
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(WIDTH, 1)})
        randomized(self)

    def tensors(self):
        names = {"stock.": "", "encoder.output_norm_enc": "hidden_norm", "encoder.": ""}
        found = self.state_dict()
        for theirs, published in names.items():
            found = {name.replace(theirs, published): tensor for name, tensor in found.items()}
        return found | (own_vocabulary(self.tokens) if len(self.tokens) < tiny.VOCABULARY else {})

    def logits(self, base, text, drafts, block=5, mask_token=7):
        states, stock = states_of(base, text[:-1]), self.stock
        context = stock.encoder(torch.cat([states[tap] for tap in self.taps], -1))
        hidden = base.get_input_embeddings()(torch.tensor([text[-1:] + [mask_token] * (block - 1)]))
        slots = torch.arange(len(text) - 1 + block)
        window, is_causal = self.sight
        sees = (slots >= len(text) - 1 - (window or len(text))) & ((slots <= slots[-block:, None]) | (not is_causal))
        mask = torch.zeros(1, 1, *sees.shape).masked_fill(~sees, -torch.inf)
        turns = stock.rotary_emb(hidden, slots[None])
        for layer in stock.layers:
            hidden = layer(hidden, context_hidden_states=context, position_embeddings=turns, attention_mask=mask)
        logits = (self.lm_head or base.lm_head)(stock.norm(hidden))[0, self.first_guess :][: len(drafts) + 1]
        for step, before in enumerate(text[-1:] + drafts if self.markov_head else ()):
            logits[step] += self.markov_head["markov_w2"](self.markov_head["markov_w1"].weight[before])
        return logits


class Assistant:
    tokens = torch.arange(tiny.VOCABULARY)

    def __init__(self, base, has_clusters):
        own = base.config.to_dict()
        layers = {"num_hidden_layers": 4, "num_kv_shared_layers": 4, "use_double_wide_mlp": False}
        narrow = {"hidden_size": 16, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        kept = {name: value for name, value in own.items() if name not in ("kv_sharing_modes", "architectures")}
        config = transformers.Gemma4AssistantConfig(
            text_config=kept | layers | narrow,
            backbone_hidden_size=base.config.hidden_size,
            use_ordered_embeddings=has_clusters,
            num_centroids=13,
            centroid_intermediate_top_k=4,
        )
        self.stock = randomized(AutoModelForCausalLM.from_config(config))
        self.stock.tie_weights()
        for layer in self.stock.model.layers:
            layer.layer_scalar.fill_(0.7)
        if has_clusters:
            self.stock.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCABULARY))

    def logits(self, base, text, drafts):
        whole = {"past_key_values": DynamicCache(config=base.config), "return_shared_kv_states": True}
        output = base(torch.tensor([text[:-1]]), output_hidden_states=True, **whole)
        window = base.config.sliding_window
        entries = dict(output.shared_kv_states)
        entries["sliding_attention"] = tuple(part[:, :, -window:] for part in entries["sliding_attention"])
        before, found = output.hidden_states[-1][:, -1:], []
        for token in text[-1:] + drafts:
            both = torch.cat([base.get_input_embeddings()(torch.tensor([[token]])), before], -1)
            place = torch.tensor([[len(text) - 1]])
            step = self.stock(inputs_embeds=both, position_ids=place, shared_kv_states=entries)
            logits, before = step.logits[0, 0], step.last_hidden_state
            is_offered = logits > logits.min() if self.stock.masked_embedding else logits.isfinite()
            found.append(logits.where(is_offered, -torch.inf))
        return torch.stack(found)
