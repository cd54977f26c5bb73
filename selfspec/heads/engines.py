"""The commands for other engines have these parts in common, whatever the kind of head."""

from selfspec.utils.quoting import shell

ENGINE_DRAFTS = 3


def sglang_command(model: str, algorithm: str) -> str:
    """Without a dtype, SGLang would run a float32 model, such as a merged LoRA, in float16 beside a bfloat16 head."""
    return (
        f"python -m sglang.launch_server --model-path {shell(model)} --dtype bfloat16 "
        f"--speculative-algorithm {algorithm} --speculative-num-steps {ENGINE_DRAFTS} "
        f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {ENGINE_DRAFTS + 1}"
    )
