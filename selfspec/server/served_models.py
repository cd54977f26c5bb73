"""The names that a request's `model` can give: one set of weights, under one LoRA or none."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from selfspec.adapter.bases import find_base
from selfspec.adapter.config import check_architecture
from selfspec.adapter.files import Adapter
from selfspec.adapter.hub import find_adapter, find_carried
from selfspec.errors import SelfSpecError
from selfspec.loading.attaching import FineTune
from selfspec.loading.base import load_config, load_tokenizer
from selfspec.loading.ends import named_ends
from selfspec.loading.fine_tunes import fine_tune_config, of_base
from selfspec.loading.hub import HUB_ARGUMENTS, asking_once, explained, locate, pick
from selfspec.loading.samples import have_same_weights, stored_samples
from selfspec.loading.sharing import attach_beside, base_of, may_write_to, obstacle_to_base
from selfspec.model import SelfSpecModel, ends_of, runtime_of, source_of
from selfspec.server.errors import ApiError

logger = logging.getLogger(__name__)

BASE = "base"  # the name of a base that has only a path
Stamp = set[tuple[Path, int, int, int]]  # each file, with its inode, size and time


@dataclass(frozen=True, eq=False)
class Served:
    """Names with the same model are equal, so the scheduler answers them in the same passes."""

    name: str
    tokenizer: Any  # a fine-tune may bring its own chat template
    model: Any  # transformers', which shares its weights with the other names'
    lora: Any  # the PeftModel around it, or None
    ends: tuple[int, ...]  # every end of turn that its files name
    head: Adapter | None = None  # in place of the one that the server was started with
    path: str | None = None  # of its LoRA, or of a head that was trained for that
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)  # of the folders that it was loaded from

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Served) and self.model is other.model

    def __hash__(self) -> int:
        return hash(self.model)

    @property
    def vocabulary_size(self) -> int:
        return self.model.config.get_text_config(decoder=True).vocab_size

    @property
    def has_changed(self) -> bool:
        return any(_stamp(folder) != stamp for folder, stamp in self.stamps.items())


class ServedModels:
    def __init__(self, model: SelfSpecModel, name: str, loras: Mapping[str, str], is_renamed: bool = False) -> None:
        """`loras` has a folder or a Hub id for each further name. A model that `is_renamed` answers to no path."""
        self.model = model
        self._runtime = runtime_of(model)
        self._source = source_of(model)
        self._head = self._runtime.adapter
        first = Served(name, model.tokenizer, model.base, self._runtime.tuned, ends_of(model))
        self.served = {name: first}
        self._unlisted: dict[str, Served] = {}
        if obstacle := self._obstacle_to_base(first):
            if loras:
                raise SelfSpecError(
                    f"{name} {obstacle}, so no other LoRA can share its base. "
                    "Give the base as --model and each fine-tune as a --lora, or leave out --lora."
                )
            logger.warning("%s %s, so its base is not served beside it.", name, obstacle)
            return
        self._base, self._base_place = self._find_base(first)
        if first.lora:
            self.served[name] = replace(first, path=self._source.name, stamps=_stamps(self._source.name))
        if not Path(self._base.name).exists():
            self.served.setdefault(self._base.name, self._base)
        else:  # clients are not told where its files lie
            base = replace(self._base, name=BASE) if first.lora else first
            self.served.setdefault(base.name, base)
            self._unlisted = {} if is_renamed else {self._base.name: base}
        for lora, path in loras.items():
            if lora in self.served:
                raise SelfSpecError(f"Two models are named {lora}. Give --lora another name.")
            self.served[lora] = self._load(lora, path)

    def find(self, name: str | None) -> Served:
        """With no name, it returns the model that the server was started with."""
        for known, served in (*self.served.items(), *self._unlisted.items()):
            if name is None or name.rstrip("/") == known.rstrip("/"):
                return served
        message = f"No model has that name. Choose from: {', '.join(self.served)}."
        raise ApiError(message, "model", 404, "model_not_found")

    def activate(self, served: Served) -> None:
        """Only the model's thread may call this."""
        self._runtime.draft_with(served.head)
        self._runtime.switch_model(served.model, served.lora)

    def describe(self, served: Served) -> str:
        """Says how it runs, and what drafts for it. Only the model's thread may ask."""
        self.activate(served)
        backend = self._runtime.backend
        drafts = "n-gram lookup"
        if learned := self._learned_drafter():
            drafts = f"{learned} and with {drafts}"
        return f"{served.name} runs {backend.description}, and drafts with {drafts}."

    def load_again(self, served: Served) -> Served:
        """Loads a new model, so `served` stays as it is. Only the model's thread may do so, while nothing runs."""
        assert served.path is not None
        return self._load(served.name, served.path, is_running=True)

    def put(self, served: Served) -> None:
        self.served = self.served | {served.name: served}  # a new table, since other threads read the old one

    def unload(self, lora: Any) -> None:
        """Only the model's thread may call this, and only while nothing runs."""
        self.activate(self._base)
        self._runtime.drop_model(lora.get_base_model())

    def _learned_drafter(self) -> str | None:
        """Names what drafts for the active model, beside n-gram lookup."""
        runtime = self._runtime
        if runtime.adapter:
            config = runtime.adapter.config
            return f"the {config.kind.title} that was trained for {config.base.name or 'a local model'}"
        if runtime.heads:
            return f"the {runtime.heads.kind.title}"
        if runtime.backend.low_bit:
            return "a 4-bit copy"
        return None

    def _obstacle_to_base(self, first: Served) -> str | None:
        if first.lora is None:
            return "holds both weights and an adapter" if hasattr(first.model, "peft_config") else None
        config = load_config(self._source.name, **self._source.arguments)
        return obstacle_to_base(first.lora, config.get_text_config(decoder=True).vocab_size)

    def _find_base(self, first: Served) -> tuple[Served, dict[str, Any]]:
        """Returns the base under the name that it was loaded by, and the arguments that find its files."""
        if first.lora is None:
            return replace(first, name=self._source.name), self._source.arguments
        name, place = of_base(first.lora.active_peft_config, self._source.arguments)
        try:
            tokenizer = load_tokenizer(name, **place)
        except SelfSpecError:  # only the fine-tune has one
            tokenizer = first.tokenizer
        model = base_of(first.lora)
        return Served(name, tokenizer, model, None, named_ends(model, tokenizer)), place

    @asking_once()
    def _load(self, name: str, given: str, is_running: bool = False) -> Served:
        """`given` is a fine-tune, or a head that was trained for one."""
        stamps = _stamps(given)
        path, arguments, head = self._resolve(given)
        stamps |= _stamps(path)
        config = fine_tune_config(path, arguments)
        if config is None:
            what = path if path == given else f"{given} is a head for {path}, which"
            with explained(path):
                raise locate(path, **arguments).obstacle or SelfSpecError(
                    f"{what} is not a LoRA: it has no adapter_config.json. Check the path."
                )
        self._check_base(path, config, arguments)
        arguments |= {"base": self._base.name, "base_revision": self._base_place.get("revision")}
        served = self._attach(name, path, arguments, is_running)
        if head:
            check_architecture(head.config.base, served.model.config)
        elif self._head and served.vocabulary_size != self._base.vocabulary_size:
            head = self._head.with_vocabulary(served.vocabulary_size)
        return replace(served, head=head, path=given, stamps=stamps)

    def _resolve(self, given: str) -> tuple[str, dict[str, Any], Adapter | None]:
        """Returns the fine-tune, the arguments that find its files, and the head that was trained for it."""
        arguments = pick(self._source.arguments, (*HUB_ARGUMENTS, "trust_remote_code"))
        if head := find_adapter(given, **pick(arguments, HUB_ARGUMENTS)):
            path, place = find_base(head, given)
            return path, arguments | place, head
        return given, arguments, find_carried(given, **arguments)

    def _attach(self, name: str, path: str, arguments: dict[str, Any], is_running: bool) -> Served:
        fine_tune = FineTune.read(path, fine_tune_config(path, arguments), arguments)
        if is_running and may_write_to(self._base.model, fine_tune):
            raise SelfSpecError(f"{path} may write to the base's weights as it loads. Restart the server to load it.")
        lora = attach_beside(self._base.model, fine_tune, keeps_dtype=self._source.prefill_in_16_bits)
        model = lora.get_base_model()
        has_tokenizer = locate(path, **arguments).matching("tokenizer*", "chat_template.*")
        tokenizer = load_tokenizer(path, **arguments) if has_tokenizer else self._base.tokenizer
        return Served(name, tokenizer, model, lora, named_ends(model, tokenizer, path, **arguments))

    def _check_base(self, path: str, config: Any, arguments: dict[str, Any]) -> None:
        """Checks that the fine-tune was trained on the weights that are served, whatever their name."""
        ours = self._base.name
        if config.base_model_name_or_path in (None, "", ours, self._replaced_base()):
            return
        theirs, place = of_base(config, arguments)
        is_same = have_same_weights(stored_samples(theirs, place), stored_samples(ours, self._base_place))
        if is_same is None:
            logger.warning("%s was trained on %s, which could not be compared with %s.", path, theirs, ours)
        elif not is_same:
            raise SelfSpecError(
                f"{path} was trained on {theirs}, whose weights are not those of {ours}. Serve it with --model. "
                "To run it on these weights all the same, change base_model_name_or_path in its adapter_config.json."
            )

    def _replaced_base(self) -> str | None:
        """Returns what the first LoRA names as its base. Whoever puts it on a copy vouches for that copy."""
        config = fine_tune_config(self._source.name, self._source.arguments | {"base": None})
        return config and config.base_model_name_or_path


def _stamps(path: str) -> dict[Path, Stamp]:
    """A Hub id has none."""
    folder = Path(path)
    return {folder: _stamp(folder)} if folder.is_dir() else {}


def _stamp(folder: Path) -> Stamp:
    stamp: Stamp = set()
    for file in (*folder.glob("*.*"), *folder.glob("*/*.safetensors")):
        with suppress(OSError):  # it is being replaced
            status = file.stat()
            stamp.add((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamp
