"""Loads a base model and its tokenizer in the fastest set-up, whole, or with an error that names the cause."""

from selfspec.adapter.hub_errors import explained
from selfspec.adapter.snapshots import FILE_ARGUMENTS, pick
from selfspec.loading.base import asks_for_bfloat16, check_device, load_base, load_config, load_tokenizer, quantization
from selfspec.loading.checkpoints import SHARED_ARGUMENTS
from selfspec.loading.fine_tunes import is_fine_tune
from selfspec.loading.gguf_files import is_gguf

__all__ = [
    "FILE_ARGUMENTS",
    "SHARED_ARGUMENTS",
    "asks_for_bfloat16",
    "check_device",
    "explained",
    "is_fine_tune",
    "is_gguf",
    "load_base",
    "load_config",
    "load_tokenizer",
    "pick",
    "quantization",
]
