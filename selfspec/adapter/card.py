"""The model card. It is made from the config alone, so it cannot hold anyone's prompts."""

import re
from typing import Any

from huggingface_hub import ModelCardData

from selfspec.adapter.config import AdapterConfig
from selfspec.quoting import markdown

CARD_FILE = "README.md"
MARK = "<!-- Written by selfspec, which replaces this card only until you edit it. -->"


def is_unedited(card: bytes, config: AdapterConfig) -> bool:
    """Whether the card says just what we wrote for this config, wherever it has been copied since."""

    def gist(text: str) -> list[str]:
        text = re.sub(r"<!-- Written by selfspec[^>]*-->", MARK, text.replace("\\", ""))
        return re.sub(r'from_pretrained\("[^"]*"', "", text).split()

    return gist(card.decode(errors="replace")) == gist(model_card(config))


def model_card(config: AdapterConfig, name: str = "path/to/this/adapter") -> str:
    base = None if config.base.is_local else config.base.name
    header: dict[str, Any] = {
        "library_name": "selfspec",
        "pipeline_tag": "text-generation",
        "tags": ["selfspec", "speculative-decoding"],
        "base_model": base and " ".join(base.split()),
        "license": config.base.license and " ".join(config.base.license.split()),
    }
    arguments = f'"{name}"' if base else f'"{name}", base="path/to/the/base/model"'
    training, speed = config.training, config.speed
    facts = {
        "Base model": base or "not published",
        "Licence of the base model": config.base.license or "not stated; see the base model",
        "Training": f"{training.tokens:,} tokens in {training.minutes:.0f} minutes on {training.hardware}",
    }
    for exit in config.exits:
        if exit.agreement is not None:
            default = " (default)" if exit.layer == config.default_exit else ""
            facts[f"Held-out agreement, exit {exit.layer}{default}"] = f"{exit.agreement:.3f}"
    if speed:
        facts["Tokens a round, greedy"] = f"{speed.tokens_per_round:.2f}"
        facts["Speed over plain decoding"] = f"{speed.over_plain:.2f}x on {speed.hardware}"
    table = "\n".join(f"| {fact} | {markdown(value)} |" for fact, value in facts.items())
    return f"""---
{ModelCardData(**header).to_yaml(original_order=sorted(header))}
---
{MARK}

# selfspec exit head for {markdown(base or "a local model")}

With this head the model's first layers draft tokens and its other layers verify them, so it generates
faster with the same output. It loads with selfspec, not as a peft adapter of the base.

```python
from selfspec import SelfSpecModel

model = SelfSpecModel.from_pretrained({arguments})
inputs = model.tokenizer("The tide rises because", return_tensors="pt").to(model.device)
print(model.tokenizer.decode(model.generate(**inputs, max_new_tokens=128)[0]))
```

| | |
|---|---|
{table}
"""
