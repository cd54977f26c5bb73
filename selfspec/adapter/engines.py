"""The engines that load an EAGLE-3 head: how to start each, and whose layers it can tap.

Read from the source of vLLM 0.36.0, SGLang 1.0.1 and llama.cpp f5e6915c2.
"""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from selfspec.adapter.config import AdapterConfig
from selfspec.quoting import shell

DRAFTS = 3
EVERYWHERE = "llama mistral qwen3 qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text gemma4_text gpt_oss"
VLLM_THROUGH_TRANSFORMERS = "qwen2 phi3 smollm3"


@dataclass(frozen=True)
class Engine:
    name: str
    format: str  # of `selfspec export`
    command: Callable[[str, str, str], str]  # from the model, the export and the family
    taps: str  # families, besides those that every engine taps
    cannot_tap: str

    def advice(self, config: AdapterConfig, model: str, export: str) -> str:
        """Lines for a shell."""
        family = str(config.base.fingerprint.architecture.get("model_type"))
        if family in self.cannot_tap.split():
            return f"# {self.name} cannot tap the layers of {family}, so it cannot use this head."
        is_known = family in f"{EVERYWHERE} {self.taps}".split()
        doubt = "" if is_known else " is not known to tap this family's layers. If yours does:"
        return f"# {self.name}{doubt}\n{self.command(model, export, family)}"


def _vllm(model: str, export: str, family: str) -> str:
    settings = json.dumps({"method": "eagle3", "model": export, "num_speculative_tokens": DRAFTS})
    backend = " --model-impl transformers" * (family in VLLM_THROUGH_TRANSFORMERS.split())
    return f"vllm serve {shell(model)}{backend} --speculative-config {shlex.quote(settings)}"


def _sglang(model: str, export: str, family: str) -> str:
    return (
        f"python -m sglang.launch_server --model-path {shell(model)} --speculative-algorithm EAGLE3 "
        f"--speculative-draft-model-path {shell(export)} --speculative-num-steps {DRAFTS} "
        f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {DRAFTS + 1}"
    )


def _llama_cpp(model: str, export: str, family: str) -> str:
    return f"llama-server -m MODEL.gguf -md {shell(export)} --spec-type draft-eagle3 --spec-draft-n-max {DRAFTS}"


ENGINES = (
    Engine("vLLM", "eagle3", _vllm, f"granite {VLLM_THROUGH_TRANSFORMERS}", "gemma3_text lfm2 granitemoehybrid"),
    Engine("SGLang", "eagle3", _sglang, "qwen2 gemma3_text", "lfm2 granite granitemoe granitemoehybrid"),
    Engine(
        "llama.cpp", "gguf", _llama_cpp, "lfm2 granite granitemoehybrid", "qwen2 gemma3_text phi3 smollm3 ministral3"
    ),
)


def serving_commands(config: AdapterConfig, model: str, adapter: str, exports: dict[str, str] | None = None) -> str:
    """A shell script for every engine. `exports` gives the path of each format that is written already."""
    lines = []
    for format, usual in {"eagle3": "eagle3-head", "gguf": "eagle3-head.gguf"}.items():
        if not (path := (exports or {}).get(format)):
            lines.append(f"selfspec export {usual} {adapter} --format {format}")
        lines += [engine.advice(config, model, path or usual) for engine in ENGINES if engine.format == format]
    return "\n".join(lines)
