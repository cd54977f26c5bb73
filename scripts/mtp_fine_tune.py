"""Gives a tiny fine-tune its MTP head back, and checks the export in transformers, selfspec and llama-server.

A tiny Qwen3.5 and its head learn a made-up language of English words. The model alone is then fine-tuned on another,
half of whose words are Chinese, and saved as transformers saves it: without the head and the vision tower.
The models stay in --folder for the next run. Exits with 1 if a check fails.
"""

import argparse
import copy
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
from common import print_markdown
from llama_server import TOLERANCE, chains, compare
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen3_5Config, Qwen3_5ForConditionalGeneration, Qwen3_5Tokenizer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

from selfspec.cli import app
from selfspec.model import SelfSpecModel
from selfspec.runtime.timing import Timed

WIDTH = 64
WORDS = 64
CLASSES = 4
ODDS = torch.tensor([0.7, 0.2, 0.1])
STEPS = 400
ROWS = 12
LENGTH = 64
PROMPTS = 24
PROMPT_WORDS = 8
NEW_TOKENS = 48
DRAFTS = 3
TEXT = {
    **{"hidden_size": WIDTH, "intermediate_size": 256, "max_position_embeddings": 4096, "mtp_num_hidden_layers": 1},
    **{"num_hidden_layers": 2, "full_attention_interval": 2, "layer_types": ["linear_attention", "full_attention"]},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}


class Language:
    """A word follows from the last one and from the class of the one before that, with three choices."""

    def __init__(self, tokens: Tensor, seed: int) -> None:
        self.tokens = tokens
        self.generator = torch.Generator().manual_seed(seed)
        self.successors = torch.randint(WORDS, (CLASSES, WORDS, len(ODDS)), generator=self.generator)

    def write(self, rows: int, length: int) -> Tensor:
        words = list(torch.randint(WORDS, (2, rows), generator=self.generator))
        while len(words) < length:
            choices = ODDS.multinomial(rows, replacement=True, generator=self.generator)
            words.append(self.successors[words[-2] % CLASSES, words[-1], choices])
        return self.tokens[torch.stack(words, 1)]


class Mtp(nn.Module):
    """Under Qwen's names. It shares no code with selfspec's."""

    def __init__(self, config: Qwen3_5Config) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Qwen3_5RMSNorm(WIDTH) for _ in range(3))
        self.fc = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.layers = nn.ModuleList([Qwen3_5DecoderLayer(config, 1)])

    def forward(self, decoder: nn.Module, tokens: Tensor, before: Tensor) -> Tensor:
        embeddings = self.pre_fc_norm_embedding(decoder.embed_tokens(tokens))
        hidden = self.fc(torch.cat([embeddings, self.pre_fc_norm_hidden(before)], -1))
        rotations = decoder.rotary_emb(hidden, torch.arange(tokens.shape[1]).expand(3, len(tokens), -1))
        return self.norm(self.layers[0](hidden, position_embeddings=rotations))


def teach(model: nn.Module, head: Mtp | None, language: Language, words: Tensor) -> None:
    """Only `words` ever occur. The other rows of the LM head stay zero, so one logit stands for them all."""
    decoder = model.get_decoder()
    size = len(model.lm_head.weight)
    table = decoder.embed_tokens
    rows = nn.Parameter(model.lm_head.weight[words].detach())
    decoder.embed_tokens = nn.Embedding.from_pretrained(table.weight[words].detach(), freeze=False)

    def surprise(states: Tensor, targets: Tensor) -> Tensor:
        logits = F.pad(states @ rows.T, (0, 1), value=float(torch.tensor(size - len(words)).log()))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def loss() -> Tensor:
        text = torch.searchsorted(words, language.write(ROWS, LENGTH))
        states = decoder(text, use_cache=False).last_hidden_state[:, :-1]
        total = surprise(states, text[:, 1:])
        for ahead in range(1, DRAFTS + 1) if head else ():
            states = head(decoder, text[:, ahead:-1], states[:, :-1])
            total = total + surprise(states, text[:, ahead + 1 :]) / DRAFTS
        return total

    descend([*decoder.parameters(), rows, *(head.parameters() if head else ())], loss)
    with torch.no_grad():
        table.weight[words] = decoder.embed_tokens.weight
        model.lm_head.weight[words] = rows
    decoder.embed_tokens = table


def descend(weights: Iterable[Tensor], loss: Callable[[], Tensor]) -> None:
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, STEPS, pct_start=0.1, cycle_momentum=False)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (last := loss()).backward()
        optimizer.step()
        schedule.step()
    print(f"Taught, down to a loss of {last.item():.2f}.", flush=True)


def qwens_tokenizer(llama_cpp: Path, folder: Path) -> Qwen3_5Tokenizer:
    """llama.cpp's converter takes only tokenizers that it knows, and its tests hold this one."""
    if not folder.exists():
        fields = gguf.GGUFReader(llama_cpp / "models/ggml-vocab-qwen35.gguf").fields
        tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
        vocabulary = {token: number for number, token in enumerate(tokens)}
        Qwen3_5Tokenizer(vocabulary, [tuple(merge.split(" ")) for merge in merges]).save_pretrained(folder)
    return Qwen3_5Tokenizer.from_pretrained(folder)


def make_models(folder: Path, tokenizer: Qwen3_5Tokenizer, first: Language, second: Language) -> None:
    torch.manual_seed(0)
    text = TEXT | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    base = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=VISION))
    head = Mtp(base.config.text_config)
    words = torch.cat([first.tokens, second.tokens]).unique()
    base.lm_head.weight.data.zero_()[words] = 0.02 * torch.randn(len(words), WIDTH)
    teach(base, head, first, words)
    base.save_pretrained(folder / "base")
    tensors = {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    save_file(load_file(path := folder / "base/model.safetensors") | tensors, path, {"format": "pt"})
    tokenizer.save_pretrained(folder / "base")

    teach(tuned := AutoModelForCausalLM.from_pretrained(folder / "base"), None, second, words)
    tuned.save_pretrained(folder / "tuned")
    tokenizer.save_pretrained(folder / "tuned")
    shutil.copytree(folder / "tuned", folder / "stale")
    save_file(tensors, folder / "stale/mtp.safetensors")
    (folder / "tuned/README.md").write_text(f"---\nbase_model: {folder / 'base'}\n---\n")  # as trainers record it


def selfspec(*arguments: object) -> None:
    print("selfspec", *arguments, flush=True)
    app(list(map(str, arguments)), standalone_mode=False)


def per_round(runs: list[Timed]) -> float:
    return sum(run.stats.new_tokens for run in runs) / sum(run.stats.new_tokens - run.stats.accepted for run in runs)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp, with llama-server in build/bin")
    options.add_argument("--folder", type=Path, default=Path("tiny-mtp"))
    options.add_argument("--tokens", type=int, default=50_000, help="to train the head on")
    arguments = options.parse_args()
    folder = arguments.folder.resolve()
    run = arguments.folder.resolve() / "run"

    tokenizer = qwens_tokenizer(arguments.llama_cpp, folder / "tokenizer")
    spellings = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))])
    english, chinese = (
        [token for token, spelling in enumerate(spellings) if re.fullmatch(pattern, spelling)]
        for pattern in (" [a-z]{3,}", " [\u4e00-\u9fff]+")
    )
    first = Language(torch.tensor(english[:WORDS]), 1)
    second = Language(torch.tensor(english[: WORDS // 2] + chinese[-WORDS // 2 :]), 2)
    old, new = (list(copy.deepcopy(one).write(PROMPTS, PROMPT_WORDS)[:, None]) for one in (first, second))
    data = tokenizer.batch_decode(copy.deepcopy(second).write(4000, PROMPT_WORDS + 1))
    if not (folder / "tuned/README.md").exists():
        make_models(folder, tokenizer, first, second)

    shutil.rmtree(run, ignore_errors=True)
    run.mkdir()
    (run / "prompts.txt").write_text("\n".join(data), "utf-8")
    (run / "recipe.yaml").write_text(f"answer_tokens: {NEW_TOKENS}\nvocabulary: 4096")  # to save time
    files = ("--data", run / "prompts.txt", "--recipe", run / "recipe.yaml", "--output", run / "head")
    selfspec("train", "--model", folder / "tuned", "--tokens", arguments.tokens, *files, "--device", "cpu")
    selfspec("export", run / "export", "--model", run / "head", "--format", "mtp", "--device", "cpu")

    cases = {
        "the base, with its own head": (folder / "base", old),
        "the fine-tune, with the stale head": (folder / "stale", new),
        "the fine-tune, with the tuned head": (run / "head", new),
        "the export": (run / "export", new),
    }
    runs = [
        chains(SelfSpecModel.from_pretrained(name, device="cpu", remember=False), prompts, NEW_TOKENS, DRAFTS)
        for name, prompts in cases.values()
    ]
    own, stale, tuned, exported = rounds = list(map(per_round, runs))
    print_markdown(("in selfspec", "tokens a round"), zip(cases, rounds, strict=True))

    def stock(name: Path) -> list[list[int]]:
        model = AutoModelForCausalLM.from_pretrained(name)
        ids = torch.cat(new)
        texts = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
        return texts[:, PROMPT_WORDS:].tolist()

    converter = arguments.llama_cpp / "convert_hf_to_gguf.py"
    gguf = run / "export.gguf"
    subprocess.run([sys.executable, converter, run / "export", "--outfile", gguf, "--outtype", "f32"], check=True)
    flags = ("--spec-type", "draft-mtp", "--spec-draft-n-max", DRAFTS)
    gap, same = compare(arguments.llama_cpp / "build/bin/llama-server", gguf, flags, new, runs[2], NEW_TOKENS)
    expected = stock(folder / "tuned")
    checks = {
        "the tuned head is at most 10% below the base's own": tuned >= 0.9 * own,
        "it is well above the stale head": tuned >= 1.5 * stale,
        "llama-server writes the same text": same == PROMPTS,
        "its acceptance is within 5% of selfspec's": abs(gap) <= TOLERANCE,
        "the export writes the fine-tune's tokens in transformers": stock(run / "export") == expected,
        "and in selfspec": [one.tokens for one in runs[3]] == expected,
        "which finds the tuned head in it": abs(exported / tuned - 1) <= TOLERANCE,
    }
    print_markdown(("check", "holds"), [(name, "yes" if holds else "NO") for name, holds in checks.items()])
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
