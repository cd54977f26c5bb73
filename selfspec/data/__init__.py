"""Prompts from a file, a folder or a Hub data set.

A format's reader yields `Row`s, `shapes` turns each into a `Prompt`, and a `PromptSource` keeps the count.
"""

from selfspec.data.opening import open_prompts
from selfspec.data.prompt import Prompt, PromptSource

__all__ = ["Prompt", "PromptSource", "open_prompts"]
