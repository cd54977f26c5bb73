"""The library's messages name Python's arguments. On the command line they name the flags instead."""

import re

FLAGS = {
    r"speculation='([\w-]*)'": r"--speculation \1",
    r"compile=True or pack=False|compile=True": "--compile",
    r"compile=False": "--no-compile",
    r"low_bit_draft=True": "--low-bit-draft",
    r"low_bit_draft=False": "--no-low-bit-draft",
    r"trust_remote_code=True": "--trust-remote-code",
    r"quantize=": "--quantize",
    r"adapter= and adapter_revision=": "--adapter",
    r"from_pretrained\(.*, base=\.\.\.\), or ": "",
    r"a device_map": "--device auto",
    r"lower max_new_tokens": "lower --max-new-tokens",
}
QUOTED = r"""(?<!\S)(?:'[^']*'|"[^"]*")"""  # a user's own text or name
_FOUND = re.compile(rf"{QUOTED}|(?<![^\s(`])(?:{'|'.join(FLAGS)})")


def with_flags(message: str) -> str:
    def spell(found: re.Match[str]) -> str:
        matches = ((re.fullmatch(argument, found[0]), flag) for argument, flag in FLAGS.items())
        return next((match.expand(flag) for match, flag in matches if match), found[0])

    return _FOUND.sub(spell, message)
