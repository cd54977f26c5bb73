"""llama.cpp runs as a peer on the same weights, tokens and threads: in 16 bits, and as its quantiser rounds them."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import PreTrainedModel

from selfspec.bench.variants import Variant
from selfspec.errors import SelfSpecError
from selfspec.hf.parts import stop_tokens
from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import locate
from selfspec.runtime.timing import Stopwatch, Timed
from selfspec.utils.machine import cache_folder, digest

logger = logging.getLogger(__name__)

FORMS = ("f16", "bf16", "Q8_0", "Q4_0")
CONVERTER = "convert_hf_to_gguf.py"


def check_installed() -> None:
    if not (importlib.util.find_spec("llama_cpp") and importlib.util.find_spec("sentencepiece")):
        raise SelfSpecError(
            '--llama-cpp needs an extra, which builds for this CPU. In selfspec\'s folder: pip install ".[llama]"'
        )


class LlamaCpp:
    """This holds one model and its cache. `llama_cpp.Llama` insists on a tokenizer, and this is given token ids."""

    def __init__(self, path: Path, context: int, stops: set[int]) -> None:
        import llama_cpp

        self.library = llama_cpp
        self.stops = stops
        weights = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = context
        settings.n_batch = context
        settings.n_threads = torch.get_num_threads()
        settings.n_threads_batch = settings.n_threads
        self.state = weights and llama_cpp.llama_init_from_model(weights, settings)
        if not self.state:
            raise SelfSpecError("llama.cpp could not load the converted model. Leave out --llama-cpp.")
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(weights))
        weakref.finalize(self, _free, llama_cpp, self.state, weights)

    def forget(self, kept: int = 0) -> None:
        """Forgets all but the first `kept` tokens. A recurrent state can only be forgotten whole."""
        if not self.library.llama_memory_seq_rm(self.library.llama_get_memory(self.state), 0, kept, -1):
            raise SelfSpecError("llama.cpp cannot keep a part of this model's cache.")

    def read(self, tokens: list[int]) -> numpy.ndarray:
        """Returns the logits after these further tokens. They hold until the next read."""
        array = (self.library.llama_token * len(tokens))(*tokens)
        if self.library.llama_decode(self.state, self.library.llama_batch_get_one(array, len(tokens))):
            raise SelfSpecError("llama.cpp failed to decode. Leave out --llama-cpp.")
        return numpy.ctypeslib.as_array(self.library.llama_get_logits_ith(self.state, -1), (self.vocabulary,))

    def time(self, ids: torch.Tensor, max_new_tokens: int, **greedy: Any) -> Timed:
        self.forget()
        watch = Stopwatch()
        unread = ids[0].tolist()
        one = ids[0, :1]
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


def llama_cpp_variants(model: PreTrainedModel, context: int, **place: Any) -> list[Variant]:
    return [Variant(name, peer.time, name) for name, peer in open_llama_cpp(model, context, **place).items()]


def open_llama_cpp(
    model: PreTrainedModel, context: int, forms: Sequence[str] = FORMS, **place: Any
) -> dict[str, LlamaCpp]:
    """Opens a stock model in each form, for texts of up to `context` tokens. `place` is where it was loaded from."""
    import llama_cpp

    is_plain = not (
        hasattr(model, "peft_config") or getattr(model, "is_quantized", False) or is_gguf(model.name_or_path)
    )
    if not is_plain or model.device.type != "cpu":
        raise SelfSpecError(
            "--llama-cpp needs plain weights on the CPU, so no peft fine-tune, GGUF file or quantised model. "
            "Leave it out, or merge the fine-tune with `selfspec export --merge`."
        )
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # or it prints a line for each tensor
    llama_cpp.llama_backend_init()
    try:
        files = _converted(locate(model.name_or_path, **place).folder, forms)
    except OSError as error:
        raise SelfSpecError(
            f"Cannot keep the model's GGUF files ({error}). Free some space, or set SELFSPEC_CACHE to another folder."
        ) from error
    return {f"llama.cpp {form}": LlamaCpp(file, context, stop_tokens(model)) for form, file in files.items()}


def _converted(source: Path, forms: Sequence[str]) -> dict[str, Path]:
    """Returns a file for each form.

    Their folder's name follows the model's files, so a changed model is converted anew.
    """
    import llama_cpp

    stamps = [(str(file.resolve()), file.stat().st_mtime_ns) for file in sorted(source.iterdir()) if file.is_file()]
    folder = cache_folder() / "gguf" / digest(llama_cpp.__version__, stamps)
    files = {form: folder / f"{form}.gguf" for form in forms}
    missing = [form for form, file in files.items() if not file.exists()]
    if not missing:
        return files
    folder.mkdir(parents=True, exist_ok=True)
    logger.warning("Converting the model for llama.cpp. The files stay in %s until you delete them.", folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        exact = Path(scratch, "exact.gguf")
        _run("llama.cpp cannot convert this model", _converter(), source, "--outtype", "f32", "--outfile", exact)
        for form in missing:
            how = llama_cpp.llama_model_quantize_default_params()
            how.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form.upper()}")
            how.nthread = torch.get_num_threads()
            if llama_cpp.llama_model_quantize(bytes(exact), bytes(exact.with_stem(form)), how):
                raise SelfSpecError(
                    f"llama.cpp could not write this model as {form}. Check the space in {folder}, "
                    "or leave out --llama-cpp."
                )
            exact.with_stem(form).replace(files[form])  # only a whole file takes its name
    return files


def _converter() -> Path:
    """Finds llama.cpp's converter.

    llama-cpp-python does not install it, but its source package holds the right one.
    """
    import llama_cpp

    checkout = os.environ.get("LLAMA_CPP")
    if checkout:
        if not Path(checkout, CONVERTER).is_file():
            raise SelfSpecError(f"LLAMA_CPP is {checkout}, which holds no {CONVERTER}. Set it to llama.cpp's source.")
        return Path(checkout, CONVERTER)
    name = f"llama_cpp_python-{llama_cpp.__version__}"
    source = cache_folder() / name
    if not source.is_dir():
        logger.warning("Downloading the source of %s, for its converter.", name)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            package = ("--no-binary", "llama-cpp-python", f"llama-cpp-python=={llama_cpp.__version__}")
            cause = "Set LLAMA_CPP to a folder with llama.cpp's source, which pip could not download"
            _run(cause, "-m", "pip", "download", "--no-deps", "--dest", scratch, *package)
            shutil.unpack_archive(next(Path(scratch).iterdir()), scratch)
            Path(scratch, name).replace(source)
    return source / "vendor" / "llama.cpp" / CONVERTER


def _run(failure: str, *arguments: str | Path) -> None:
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise SelfSpecError(f"{failure} ({cause}). Or leave out --llama-cpp.")
