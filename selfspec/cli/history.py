"""The cache that a chat carries from one turn to the next."""

from typing import Any

from transformers import DynamicCache

from selfspec.model import SelfSpecModel, runtime_of
from selfspec.models.parts import cache_keyword


class History:
    def __init__(self, model: SelfSpecModel) -> None:
        self._base, self._is_hybrid = model.base, runtime_of(model).backend.parts.is_hybrid
        self._cache = self._new_cache()
        self.tokens: list[int] = []  # that the cache holds

    def arguments_for(self, prompt: list[int]) -> dict[str, Any]:
        """Keeps only what the prompt starts with: a template may spell a turn otherwise than it was generated."""
        limit = min(len(self.tokens), len(prompt) - 1)
        common = next((index for index in range(limit) if self.tokens[index] != prompt[index]), limit)
        if surplus := self._cache.get_seq_length() - common:
            if self._is_hybrid:  # a recurrent state cannot be wound back
                self._cache, common = self._new_cache(), 0
            else:
                self._cache.crop(-surplus)
        self.tokens = self.tokens[:common]
        return {cache_keyword(self._base): self._cache}

    def _new_cache(self) -> DynamicCache:
        """Without a config it keeps every token, so it can be cut back even under a sliding window."""
        return DynamicCache(config=self._base.config) if self._is_hybrid else DynamicCache()
