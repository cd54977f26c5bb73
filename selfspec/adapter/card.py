"""The model card is made from the config alone, so it cannot hold anyone's prompts."""

import re
from typing import Any

from huggingface_hub import ModelCardData

from selfspec.adapter.config import AdapterConfig, is_path
from selfspec.utils.quoting import markdown, printable, shell

CARD_FILE = "README.md"
MARK = "<!-- Written by selfspec, which replaces this card only until you edit it. -->"
WITH_COPIES = ", with copied drafts"


def is_unedited(card: bytes, config: AdapterConfig) -> bool:
    """Tells whether the card says just what we wrote for this config, wherever it has been copied since."""

    def gist(text: str) -> list[str]:
        text = re.sub(r"<!-- Written by selfspec[^>]*-->", MARK, text.replace("\\", ""))
        text = text.replace(WITH_COPIES, "")  # which earlier cards did not say
        return re.sub(r'from_pretrained\("[^"]*"|(?<=--adapter ).*(?= --format)', "", text).split()

    written = fallbacks(model_card(config).encode())
    return gist(card.decode(errors="replace")) in [gist(ours.decode()) for ours in written]


def fallbacks(card: bytes) -> list[bytes]:
    """Returns the card, and then versions without the metadata that the Hub accepts only from lists of its own."""
    header, end, body = card.partition(b"\n---")
    without = (rb"(?m)\r?\n(%s):.*(\n[ -].*)*" % keys for keys in (b"license", b"base_model", b"license|base_model"))
    return [*dict.fromkeys([card, *(re.sub(lines, b"", header) + end + body for lines in without)])]


def model_card(config: AdapterConfig, name: str = "path/to/this/adapter") -> str:
    base = _base(config)
    missing = "fine-tune" if config.base.fine_tune else "base/model"
    arguments = f'"{name}"' if base else f'"{name}", base="path/to/the/{missing}"'
    usage = config.kind.summary
    if config.kind.export_formats:
        model = _base_for_a_shell(config)
        merging, whole = _whole_model(config)
        commands = merging + serving_commands(config, whole, f"--model {shell(model)} --adapter {shell(name)}")
        usage += f"\nExport it for your engine, and start that:\n\n```sh\n{commands}\n```"
        usage += "\n\nselfspec drafts with it as it is:"
    return f"""{_header(config)}
{MARK}

# selfspec {config.kind.title} for {markdown(_title(config))}

{usage}

```python
from selfspec import SelfSpecModel

model = SelfSpecModel.from_pretrained({arguments})
inputs = model.tokenizer("The tide rises because", return_tensors="pt").to(model.device)
print(model.tokenizer.decode(model.generate(**inputs, max_new_tokens=128)[0]))
```

{_facts(config)}
"""


def export_card(config: AdapterConfig, format: str) -> str:
    """Returns the card of a folder that other engines load."""
    merging, model = _whole_model(config)
    folder = "path/to/this/folder"
    commands = merging + config.kind.engine_commands(format, _family(config), model, folder)
    return f"""{_header(config, library=None)}

# {config.kind.title} for {markdown(_title(config))}

Trained and exported by selfspec. The figures below come from selfspec's own decoding.

```sh
{commands}
```

{_facts(config)}
"""


def serving_commands(config: AdapterConfig, model: str, adapter: str, exports: dict[str, str] | None = None) -> str:
    """Returns a shell script for every engine. `exports` gives the path of each format that is written already."""
    lines = []
    for format, usual in config.kind.export_formats.items():
        path = (exports or {}).get(format)
        if not path:
            lines.append(f"selfspec export {usual} {adapter} --format {format}")
        lines.append(config.kind.engine_commands(format, _family(config), model, path or usual))
    return "\n".join(lines)


def _family(config: AdapterConfig) -> str:
    return str(config.base.fingerprint.architecture.get("model_type"))


def _base(config: AdapterConfig) -> str | None:
    return None if config.base.is_local else config.base.name


def _title(config: AdapterConfig) -> str:
    fine_tune = config.base.fine_tune
    if not fine_tune:
        return _base(config) or "a local model"
    is_public = fine_tune.base and not is_path(fine_tune.base)
    return f"{fine_tune.name}, a fine-tune of {fine_tune.base if is_public else 'a local model'}"


def _base_for_a_shell(config: AdapterConfig) -> str:
    """The name stays on one line, so that it cannot close a block of code."""
    return printable(" ".join((_base(config) or "path/to/the/base/model").split()))


def _whole_model(config: AdapterConfig) -> tuple[str, str]:
    """The engines need whole weights. Returns the command that makes them, if any, and their name."""
    model = _base_for_a_shell(config)
    if config.base.is_fine_tune and not config.kind.is_shipped:
        return f"selfspec export merged --model {shell(model)} --merge\n", "merged"
    return "", model


def _header(config: AdapterConfig, library: str | None = "selfspec") -> str:
    base = _base(config)
    header: dict[str, Any] = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "tags": ["selfspec", "speculative-decoding", *config.kind.tags],
        "base_model": base and " ".join(base.split()),
        "license": config.base.license and " ".join(config.base.license.split()),
    }
    return f"---\n{ModelCardData(**header).to_yaml(original_order=sorted(header))}\n---"


def _facts(config: AdapterConfig) -> str:
    training = config.training
    speed = config.speed
    unpublished = f"{_title(config)}; not published" if config.base.fine_tune else "not published"
    facts = {
        "Base model": _base(config) or unpublished,
        "Licence of the base model": config.base.license or "not stated; see the base model",
        "Training": f"{training.tokens:,} tokens in {training.minutes:.0f} minutes on {training.hardware}",
    }
    origin = config.base.origin
    if config.kind.is_published and origin and not is_path(origin):
        facts["Fitted from"] = f"{origin}, whose licence applies too"
    for spec in config.exits:
        if spec.agreement is not None:
            default = " (default)" if spec.layer == config.default_exit else ""
            which = f", exit {spec.layer}{default}" if spec.layer else ""
            facts[f"Held-out agreement{which}"] = f"{spec.agreement:.3f}"
    if speed:
        if speed.over_no_head is not None:
            facts["Speed over selfspec with no head"] = f"{speed.over_no_head:.2f}x on {speed.hardware}"
        facts["Tokens a round, greedy"] = f"{speed.tokens_per_round:.2f}"
        facts[f"Speed over plain decoding{WITH_COPIES}"] = f"{speed.over_plain:.2f}x on {speed.hardware}"
    return "| | |\n|---|---|\n" + "\n".join(f"| {fact} | {markdown(value)} |" for fact, value in facts.items())
