"""The commands for other engines have these parts in common, whatever the kind of head."""

import json
import shlex

from selfspec.utils.quoting import shell

ENGINE_DRAFTS = 3
SGLANG_CHAIN = (
    f"--speculative-num-steps {ENGINE_DRAFTS} --speculative-eagle-topk 1 "
    f"--speculative-num-draft-tokens {ENGINE_DRAFTS + 1}"
)


def sglang_command(model: str, algorithm: str, flags: str = SGLANG_CHAIN) -> str:
    """Without a dtype, SGLang would run a float32 model, such as a merged LoRA, in float16 beside a bfloat16 head."""
    return (
        f"python -m sglang.launch_server --model-path {shell(model)} --dtype bfloat16 "
        f"--speculative-algorithm {algorithm} {flags}"
    )


def vllm_command(model: str, method: str, head: str | None = None, flags: str = "") -> str:
    """With no `head`, the model holds its own."""
    source = {"model": head} if head else {}
    settings = json.dumps({"method": method, **source, "num_speculative_tokens": ENGINE_DRAFTS})
    return f"vllm serve {shell(model)}{flags} --speculative-config {shlex.quote(settings)}"


def llama_cpp_command(method: str, head: str | None = None, model: str = "MODEL.gguf") -> str:
    source = f" -md {shell(head)}" if head else ""
    return f"llama-server -m {shell(model)}{source} --spec-type draft-{method} --spec-draft-n-max {ENGINE_DRAFTS}"


def converted_for_llama_cpp(method: str, folder: str) -> str:
    """llama.cpp's own converter reads a published head's folder."""
    file = f"{folder}.gguf"
    return (
        f"python convert_hf_to_gguf.py {shell(folder)} --target-model-dir MODEL_FOLDER --outtype bf16 "
        f"--outfile {shell(file)}\n{llama_cpp_command(method, file)}"
    )
