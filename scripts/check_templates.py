"""Tries every chat template in some folders, and names those that selfspec does not serve wholly.

    python scripts/check_templates.py trl/trl/chat_templates llama.cpp/models/templates

Each template must show all of an agent's conversations, and each reply that it writes must be read back. No model
is needed: a tokenizer of bytes stands in, with a special token for each tag of the template that looks like one.
"""

import argparse
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from selfspec.chat.reading import functions_of, text_of
from selfspec.chat.rendering import Refused
from selfspec.chat.templates import ChatTemplate
from tests import tiny
from tests.chat.test_rendering import agents_turns

SPECIAL = re.compile(r"""<[|\uff5c][^<>\s']*[|\uff5c]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[e~\[""")
PROPERTIES = {"room": {"type": "string", "description": "A room."}, "lamps": {"type": "array", "items": {}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["room"]}
TOOLS = [{"type": "function", "function": {"name": "light", "description": "Lights it.", "parameters": SCHEMA}}]
FUNCTION = {"name": "light", "arguments": {"room": ' }, {"José" ', "lamps": [{"watts": 7}, "tall"]}}
QUESTION = [{"role": "user", "content": "Is it dark?"}]
REPLIES = [
    {"content": "It is.", "reasoning_content": "The sun has set."},
    {"content": "", "tool_calls": [{"id": "callidone", "type": "function", "function": FUNCTION}]},
]


def load(path: Path) -> ChatTemplate:
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = path.read_text("utf-8")
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(tokenizer.chat_template))), special_tokens=True)
    return ChatTemplate(tokenizer, [tiny.EOS])


def faults_in_showing(template: ChatTemplate) -> Iterator[str]:
    for seed in range(5):
        for messages in agents_turns(random.Random(seed)):
            text = template.render(messages, TOOLS).text
            if any(word not in text for word in re.findall(r"w\d+w", str(messages))):
                yield "it loses a message or a call"


def faults_in_reading(template: ChatTemplate) -> Iterator[str]:
    variables = template.variables_for("high")
    prompt = template.render(QUESTION, TOOLS, variables)
    for reply in REPLIES:
        messages = [*QUESTION, {"role": "assistant", **reply}]
        whole = template.render(messages, TOOLS, variables | {"add_generation_prompt": False}).text
        written = whole.removeprefix(prompt.text)
        is_shown = whole.startswith(prompt.text) and reply.get("reasoning_content", "") in written
        tokens = template.tokenizer.encode(written) if is_shown else template.encode_reply(prompt, reply)
        expected = (reply["content"], reply.get("reasoning_content", ""), [FUNCTION] if "tool_calls" in reply else [])
        if (found := read(template, prompt.text, tokens)) != expected:
            yield f"it reads {found}"


def read(template: ChatTemplate, prompt: str, tokens: list[int]) -> tuple:
    reader = template.reader(prompt, {"light": SCHEMA})
    pieces = []
    for token in tokens:
        pieces += reader.add(token)
        if reader.is_cut or token in template.ends:
            break
    pieces += reader.end()
    return text_of(pieces, "content").strip(), text_of(pieces, "reasoning_content"), functions_of(pieces)


def first_fault(path: Path) -> str | None:
    template = load(path)
    try:
        return next(faults_in_showing(template), None) or next(faults_in_reading(template), None)
    except Refused as refusal:
        return str(refusal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    paths = [path for folder in parser.parse_args().folders for path in sorted(folder.glob("*.jinja"))]
    faults = {path: fault for path in paths if (fault := first_fault(path))}
    for path, fault in faults.items():
        print(f"{path.stem}: {fault}")
    asked = [path.stem for path in paths if not load(path).knows_calls]
    print(f"Asked to call in another format than their own: {', '.join(asked)}")
    print(f"{len(paths) - len(faults)} of {len(paths)} templates are served wholly.")


if __name__ == "__main__":
    main()
