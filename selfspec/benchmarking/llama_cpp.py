"""llama.cpp at 16 bits as a peer, on the same weights and the same tokens."""

import importlib.util
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from selfspec.benchmarking.variants import Variant
from selfspec.errors import SelfSpecError
from selfspec.models.parts import stop_tokens
from selfspec.timing import Stopwatch, Timed

NAME = "llama.cpp f16"


def check_installed() -> None:
    if not (importlib.util.find_spec("llama_cpp") and importlib.util.find_spec("gguf")):
        raise SelfSpecError("--llama-cpp needs: pip install llama-cpp-python gguf. The first builds for this CPU.")


def llama_cpp_variant(model: PreTrainedModel, context: int) -> Variant:
    import llama_cpp
    import numpy

    config, threads = model.config, torch.get_num_threads()
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default" or model.device.type != "cpu":
        raise SelfSpecError("--llama-cpp converts only Llama models with plain rope, on the CPU. Leave it out.")
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # or it prints a line for each tensor
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch) / "model.gguf"
        _write_gguf(model, path)
        # Llama() insists on a tokenizer, and the peer is given token ids.
        llama_cpp.llama_backend_init()
        weights = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = context
    settings.n_threads = settings.n_threads_batch = threads
    if not (state := weights and llama_cpp.llama_init_from_model(weights, settings)):
        raise SelfSpecError("llama.cpp could not load the converted model. Leave out --llama-cpp.")
    stops = stop_tokens(model)

    def run(ids: torch.Tensor, max_new_tokens: int, **sampling: Any) -> Timed:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(state), True)
        watch, unread = Stopwatch(), ids[0].tolist()
        watch.put(ids)
        tokens: list[int] = []
        while len(tokens) < max_new_tokens and not (tokens and tokens[-1] in stops):
            array = (llama_cpp.llama_token * len(unread))(*unread)
            if llama_cpp.llama_decode(state, llama_cpp.llama_batch_get_one(array, len(unread))):
                raise SelfSpecError("llama.cpp failed to decode. Leave out --llama-cpp.")
            logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(state, -1), (config.vocab_size,))
            unread = [int(logits.argmax())]
            tokens += unread
            watch.put(ids[0, :1])
        return watch.result(tokens)

    return Variant(NAME, run, NAME)


def _write_gguf(model: PreTrainedModel, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        array = weight.detach().to(torch.float16 if weight.ndim == 2 else torch.float32).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
