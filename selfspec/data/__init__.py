"""This folder reads prompts from a file, a folder or a Hub data set.

A format's reader yields `DataRow`s, `shapes` turns each into a `Prompt`, and a `PromptSource` keeps the count.
"""

from selfspec.data.conversations import Prompt
from selfspec.data.sources import PromptSource, open_prompts

__all__ = ["Prompt", "PromptSource", "open_prompts"]
