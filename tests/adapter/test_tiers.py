"""A stored head says which tokens it drafts, and not how often anyone wrote them."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load

from selfspec.adapter.files import VOCABULARY_FILE, adapter_files, load_adapter, save_adapter
from selfspec.heads.vocabulary import commonest
from tests import tiny


@pytest.mark.parametrize(("kind", "sizes"), [("adapter_folder", [40]), ("eagle3_folder", [40, 80])])
def test_only_the_drafted_tokens_are_stored(kind, sizes, request, tmp_path):
    adapter = load_adapter(request.getfixturevalue(kind))
    counts = torch.randint(0, 50, (tiny.VOCABULARY,), generator=torch.Generator().manual_seed(0))
    adapter = replace(adapter, token_counts=counts, config=adapter.config.model_copy(update={"vocabulary": 40}))
    (stored,) = load(adapter_files(adapter)[VOCABULARY_FILE]).values()
    assert stored.unique().tolist() == list(range(len(sizes) + 1))
    for size in sizes:
        assert set(commonest(stored, size).tolist()) == set(commonest(counts, size).tolist())
    save_adapter(adapter, tmp_path)
    assert adapter_files(load_adapter(tmp_path))[VOCABULARY_FILE] == adapter_files(adapter)[VOCABULARY_FILE]
