"""Runs a call through stock `generate` and through selfspec, under a drafter of chosen quality."""

import contextlib
from unittest import mock

import torch

from selfspec.decoding.decoder import Drafter
from selfspec.drafting.base import Method, chain_draft
from selfspec.drafting.planner import Planner
from selfspec.drafting.tree import TreeDrafter
from selfspec.hf.parts import cache_keyword
from selfspec.runtime.methods import METHODS

DRAFTERS = ("perfect", "middling", "useless")
DRAFT = 5


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


class Scripted(Drafter):
    """Every round drafts a chain from the known result: all right, wrong at each third token, or all wrong."""

    max_nodes = DRAFT + 1

    def __init__(self, quality, sequences, mask):
        start = mask.shape[1]
        self.quality = quality
        self.known = [
            [*row[:start][real.bool()].tolist(), *row[start:].tolist()]
            for row, real in zip(sequences, mask, strict=True)
        ]

    def draft(self, text, cache):
        return chain_draft(text, [self.chain(row, len(text.texts[row])) for row in text.rows])

    def chain(self, row, start):
        tokens = (self.known[row][start:] + [0] * DRAFT)[:DRAFT]
        for step in range(DRAFT):
            if self.quality == "useless" or (self.quality == "middling" and (start + step) % 3 == 0):
                tokens[step] = (tokens[step] + 1) % 4
        return tokens


def scripted(quality, sequences, mask):
    """Puts that drafter in the place of `auto`."""
    return mock.patch.dict(METHODS, auto=Method(lambda setup: Scripted(quality, sequences, mask), needs_head=False))


def always_in_4_bits():
    """The planner would never find that worth it for a tiny model."""
    pays = Planner.copy_pays
    return mock.patch.object(Planner, "copy_pays", lambda *arguments: pays(*arguments) or True)


def by_the_head_alone():
    """N-gram lookup would hide how good a head is."""
    return mock.patch.object(TreeDrafter, "_copier", return_value=None)


def run(model, inputs, seed=0, **arguments):
    """The output, with what was streamed and where torch's generator was left."""
    torch.manual_seed(seed)
    streamer = Recorder()
    arguments = {"return_dict_in_generate": True, "streamer": streamer} | arguments
    output = model.generate(**inputs, **arguments)
    return output, streamer.events, torch.rand(1).item()


def assert_same(base, model, inputs, drafter=None, ours=None, fresh=dict, **arguments):
    """Returns our output. `ours` holds arguments for selfspec alone; `fresh` makes those that have state."""
    expected, expected_stream, expected_next = run(base, inputs, **arguments, **fresh())
    sequences = getattr(expected, "sequences", expected)
    mask = inputs["attention_mask"].repeat_interleave(len(sequences) // len(inputs["input_ids"]), 0)
    with scripted(drafter, sequences, mask) if drafter else contextlib.nullcontext():
        output, stream, next_random = run(model, inputs, **arguments, **fresh(), **ours or {})
    assert getattr(output, "sequences", output).tolist() == sequences.tolist()
    assert stream == expected_stream
    assert next_random == expected_next
    if not isinstance(expected, torch.Tensor):
        assert output.keys() == expected.keys()
        for name in {"scores", "logits"} & expected.keys():
            torch.testing.assert_close(output[name], expected[name], atol=2e-4, rtol=1e-3)
        name = cache_keyword(base)
        if name in expected:
            assert_same_cache(output[name], expected[name], mask)
    return output


def assert_same_cache(ours, theirs, mask):
    assert type(ours) is type(theirs)
    assert ours.get_seq_length() == theirs.get_seq_length()
    real = torch.nn.functional.pad(mask, (0, int(theirs.get_seq_length()) - mask.shape[1]), value=1).bool()
    for our_layer, their_layer in zip(ours.layers, theirs.layers, strict=True):
        for name in ("conv_states", "recurrent_states"):
            torch.testing.assert_close(
                getattr(our_layer, name, None), getattr(their_layer, name, None), atol=2e-4, rtol=1e-3
            )
        if getattr(their_layer, "keys", None) is None:
            continue
        shown = real[:, None, -their_layer.keys.shape[2] :, None]  # what stock leaves under padding is arbitrary
        torch.testing.assert_close(our_layer.keys * shown, their_layer.keys * shown, atol=2e-4, rtol=1e-3)
        torch.testing.assert_close(our_layer.values * shown, their_layer.values * shown, atol=2e-4, rtol=1e-3)
