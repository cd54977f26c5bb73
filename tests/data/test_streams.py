"""The real `datasets` library streams from a local folder that stands in for the Hub."""

import json

import datasets
import pytest

from selfspec.data import open_prompts
from selfspec.errors import SelfSpecError

CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en-train.jsonl}, {split: test, path: en-test.jsonl}]
- config_name: fr
  data_files: [{split: test, path: fr-test.jsonl}]
---
"""


@pytest.fixture(autouse=True)
def hub(tmp_path, save, monkeypatch):
    save("hub/acme/asks/README.md", CARD)
    save("hub/acme/asks/en-train.jsonl", '{"question": "One", "title": "T"}\n{"question": "", "title": "U"}\n')
    save("hub/acme/asks/en-test.jsonl", '{"question": "Two", "title": "V"}\n')
    save("hub/acme/asks/fr-test.jsonl", '{"question": "Trois"}\n')
    load = datasets.load_dataset

    def load_locally(path, **options):
        assert options["streaming"]
        if not (tmp_path / "hub" / path).is_dir():
            raise ConnectionError(f"Couldn't reach {path!r} on the Hub")
        return load(str(tmp_path / "hub" / path), cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "TORCH_AVAILABLE", False)  # saves seconds of importing
    monkeypatch.chdir(tmp_path)


def serve(monkeypatch, rows):
    splits = {"train": datasets.IterableDataset.from_generator(rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)


def test_stream_repeats_and_counts_no_row_twice():
    source = open_prompts("acme/asks", config="en")
    assert source.count is None
    for _ in range(2):
        assert [prompt.messages for prompt in source] == [({"role": "user", "content": "One"},)]
    assert source.notes() == [
        "Read the split 'train'; --split picks another.",
        "Skipped 1 row with an empty prompt.",
        "Left out 'title'. If the model should read that, add it to the prompt.",
    ]


def test_split_config_and_column(texts):
    choices = [{"config": "en", "split": "test"}, {"config": "fr"}, {"config": "en", "column": "Title"}]
    assert [texts("acme/asks", **options) for options in choices] == [["Two"], ["Trois"], ["T", "U"]]
    assert len({open_prompts("acme/asks", **options).digest for options in choices}) == 3
    by_default, by_name = (open_prompts("acme/asks", config="en", split=split) for split in (None, "train"))
    assert by_default.digest == by_name.digest


def test_wrong_options_are_refused_on_opening(refusal):
    assert "'en', 'fr'" in refusal("acme/asks")
    assert "Give --split one of 'train', 'test'" in refusal("acme/asks", config="en", split="dev")
    assert "acme/asks, split train, row 1: there is no column 'x'" in refusal("acme/asks", config="en", column="x")
    assert "no usable prompts" in refusal("acme/asks", config="en", need_answers=True)


def test_mistyped_folder_is_not_only_a_hub_failure(save, refusal):
    save("prompts/a.txt", "Hi\n")
    message = refusal("promts")
    assert message.startswith("promts: there is no such file or folder (did you mean prompts?)")
    assert "Couldn't reach" in message


def test_late_broken_row_is_skipped_and_a_lost_connection_is_told(monkeypatch):
    def rows():
        for index in range(200):
            yield {"messages": json.dumps([{"role": "narrator" if index == 150 else "user", "content": "Hi"}])}
        raise ConnectionError("reset by peer")

    serve(monkeypatch, rows)
    source, seen = open_prompts("acme/asks"), []
    with pytest.raises(SelfSpecError, match=r"row 201: the stream failed \(reset by peer\)"):
        seen.extend(source)
    assert len(seen) == 199
    assert source.notes() == ["Skipped 1 row that could not be used (broken, or past a limit)."]
