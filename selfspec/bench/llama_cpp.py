"""llama.cpp as a peer, on the same weights, tokens and threads: at 16 bits, and as its own quantiser rounds them."""

import hashlib
import importlib.util
import logging
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import PreTrainedModel

from selfspec.bench.variants import Variant
from selfspec.errors import SelfSpecError
from selfspec.generation.timing import Stopwatch, Timed
from selfspec.models.gguf_writing import gguf_writer, interleave_rotary
from selfspec.models.parts import stop_tokens
from selfspec.utils.machine import cache_folder, digest

logger = logging.getLogger(__name__)

FORMS = ("f16", "Q8_0", "Q4_0")
CONVERTS = (
    "--llama-cpp converts only Llama models with plain rope, on the CPU, and neither a peft fine-tune nor "
    "bitsandbytes' weights. Leave it out."
)


def check_installed() -> None:
    if not (importlib.util.find_spec("llama_cpp") and importlib.util.find_spec("gguf")):
        raise SelfSpecError("--llama-cpp needs: pip install llama-cpp-python gguf. The first builds for this CPU.")


class LlamaCpp:
    """One model and its cache. `llama_cpp.Llama` insists on a tokenizer, and this is given token ids."""

    def __init__(self, path: Path, context: int, vocabulary: int, stops: set[int]) -> None:
        import llama_cpp

        self.library, self.vocabulary, self.stops = llama_cpp, vocabulary, stops
        weights = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.state = weights and llama_cpp.llama_init_from_model(weights, settings)
        if not self.state:
            raise SelfSpecError("llama.cpp could not load the converted model. Leave out --llama-cpp.")
        weakref.finalize(self, _free, llama_cpp, self.state, weights)

    def forget(self) -> None:
        self.library.llama_memory_clear(self.library.llama_get_memory(self.state), True)

    def read(self, tokens: list[int]) -> numpy.ndarray:
        """The logits after these further tokens. They hold until the next read."""
        array = (self.library.llama_token * len(tokens))(*tokens)
        if self.library.llama_decode(self.state, self.library.llama_batch_get_one(array, len(tokens))):
            raise SelfSpecError("llama.cpp failed to decode. Leave out --llama-cpp.")
        return numpy.ctypeslib.as_array(self.library.llama_get_logits_ith(self.state, -1), (self.vocabulary,))

    def time(self, ids: torch.Tensor, max_new_tokens: int, **greedy: Any) -> Timed:
        self.forget()
        watch, unread, one = Stopwatch(), ids[0].tolist(), ids[0, :1]
        watch.put(ids)
        tokens: list[int] = []
        while len(tokens) < max_new_tokens and not (tokens and tokens[-1] in self.stops):
            unread = [int(self.read(unread).argmax())]
            tokens += unread
            watch.put(one)
        return watch.result(tokens)


def _free(library: Any, state: Any, weights: Any) -> None:
    library.llama_free(state)
    library.llama_model_free(weights)


def llama_cpp_variants(model: PreTrainedModel, context: int, forms: Sequence[str] = FORMS) -> list[Variant]:
    return [Variant(name, peer.time, name) for name, peer in open_llama_cpp(model, context, forms).items()]


def open_llama_cpp(model: PreTrainedModel, context: int, forms: Sequence[str] = FORMS) -> dict[str, LlamaCpp]:
    """A stock model in each form, for texts of up to `context` tokens."""
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # or it prints a line for each tensor
    llama_cpp.llama_backend_init()
    try:
        folder = _converted(model)
    except OSError as error:
        raise SelfSpecError(
            f"Cannot keep the model's GGUF files ({error}). Free some space, or set SELFSPEC_CACHE to another folder."
        ) from error
    arguments = (context, model.config.vocab_size, stop_tokens(model))
    return {f"llama.cpp {form}": LlamaCpp(folder / f"{form}.gguf", *arguments) for form in forms}


def _converted(model: PreTrainedModel) -> Path:
    """A folder with a file for each form. Its name follows every weight, so a changed model is converted anew."""
    import llama_cpp

    settings, weights = _settings(model.config), hashlib.sha256()
    for _, tensor in _tensors(model):
        weights.update(tensor.data)
    folder = cache_folder() / "gguf" / digest(llama_cpp.__version__, settings, weights.digest())
    if all((folder / f"{form}.gguf").exists() for form in FORMS):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    logger.warning("Converting the model for llama.cpp. The files stay in %s until you delete them.", folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with gguf_writer(full := Path(scratch, "f16.gguf"), "llama", settings) as writer:
            for name, tensor in _tensors(model):
                writer.add_tensor(name, tensor)
        for form in FORMS[1:]:
            how = llama_cpp.llama_model_quantize_default_params()
            how.ftype, how.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}"), torch.get_num_threads()
            if llama_cpp.llama_model_quantize(bytes(full), bytes(full.with_stem(form)), how):
                raise SelfSpecError(
                    f"llama.cpp could not write this model as {form}. Check the space in {folder}, "
                    "or leave out --llama-cpp."
                )
        for path in list(Path(scratch).iterdir()):  # only whole files take their names
            path.replace(folder / path.name)
    return folder


def _settings(config: Any) -> dict[str, Any]:
    """By the names of the writer's `add_` methods."""
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default" or config.hidden_act != "silu":
        raise SelfSpecError(CONVERTS)
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": config.head_dim,
        "value_length": config.head_dim,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "tokenizer_model": "no_vocab",
    }


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, numpy.ndarray]]:
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if not (stored and weight.is_floating_point() and weight.is_cpu):
            raise SelfSpecError(CONVERTS)
        if ".q_proj." in name or ".k_proj." in name:
            weight = interleave_rotary(weight, model.config.head_dim)
        yield stored, weight.detach().to(torch.float16 if weight.ndim == 2 else torch.float32).contiguous().numpy()
