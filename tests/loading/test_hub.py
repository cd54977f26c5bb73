"""What is asked of the Hub, what is made of its answers, and what is sent to it."""

import copy
import io
import shutil
import socket
import traceback
from unittest import mock

import peft
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter, save_adapter
from selfspec.adapter.hub import push_adapter
from selfspec.loading import hub as snapshots
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.fake_hub import TOKEN, read_all, serving

INPUTS = tiny.prompts(9) | {"max_new_tokens": 8}


@pytest.fixture
def hub(tmp_path, model_folder):
    snapshots._notice_once.cache_clear()
    with serving(tmp_path / "home") as server:
        server.add("maker/tiny", read_all(model_folder))
        yield server


def load(name, **arguments):
    return SelfSpecModel.from_pretrained(name, device="cpu", **arguments)


def test_a_mirror_is_asked_once_and_only_for_what_is_needed(hub, tmp_path):
    tiny.make_model().save_pretrained(tmp_path / "shards", max_shard_size="60KB")
    tiny.make_tokenizer().save_pretrained(tmp_path / "shards")
    needed = read_all(tmp_path / "shards")
    others = "pytorch_model.bin consolidated.safetensors onnx/config.json original/tokenizer.model trainer_state.json"
    hub.add("maker/shards", needed | dict.fromkeys(others.split(), b""))
    hub.is_mirror = True
    model = load("maker/shards")
    assert torch.equal(model.generate(**INPUTS), tiny.make_model().generate(**INPUTS))
    assert model.name_or_path == model.tokenizer.name_or_path == "maker/shards"
    assert hub.downloads() == needed.keys() and sum("/api/" in path for path in hub.requests) == 1
    assert AutoModelForCausalLM.from_pretrained("maker/shards", local_files_only=True).config.vocab_size == 260


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.add("maker/t5", {"config.json": b'{"model_type": "t5"}', "model.safetensors": b""})
    with pytest.raises(SelfSpecError, match="encoder-decoder"):
        load("maker/t5")
    assert hub.downloads() == {"config.json"}


def test_a_models_own_code_is_fetched_only_when_trusted(hub, model_folder):
    files = read_all(model_folder)
    mapping = b'{"auto_map": {"AutoModelForCausalLM": "own.Own"},'
    code = {"own.py": b"from .parent import Parent\nclass Own(Parent): pass\n"}
    code["parent.py"] = b"from transformers import LlamaForCausalLM as Parent\n"
    hub.add("maker/own", files | code | {"config.json": files["config.json"].replace(b"{", mapping, 1)})
    load("maker/own")
    assert "own.py" not in hub.downloads()
    assert type(load("maker/own", trust_remote_code=True).base).__name__ == "Own"


@pytest.mark.parametrize("fault", ["closed port", "silence", 503, 403])
def test_a_cached_lora_loads_with_its_own_template_and_one_notice(hub, fault, tmp_path, caplog):
    tuned = peft.get_peft_model(tiny.make_model(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    tuned.peft_config["default"].base_model_name_or_path = "maker/tiny"
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    hub.add("me/lora", read_all(tmp_path / "lora") | {"chat_template.jinja": b"Mine"})
    load("me/lora")
    with socket.socket() as port, mock.patch("time.sleep", side_effect=AssertionError("a retry")):
        port.bind(("127.0.0.1", 0))
        if fault == "silence":
            port.listen()
        hub.outage = fault if isinstance(fault, int) else None
        address = hub.url if hub.outage else f"http://127.0.0.1:{port.getsockname()[1]}"
        with (
            mock.patch.object(constants, "ENDPOINT", address),
            mock.patch.object(snapshots, "PATIENCE_IF_CACHED", 0.1),
        ):
            model = load("me/lora")
            assert model.tokenizer.chat_template == "Mine"
    assert torch.equal(model.generate(**INPUTS), tuned.generate(**INPUTS))
    assert caplog.text.count("cached files are used") == 1


def test_a_branch_is_followed_but_a_loaded_model_keeps_its_commit(hub):
    before = load("maker/tiny")
    hub.add("maker/tiny", hub.files("maker/tiny") | {"chat_template.jinja": b"New"})
    assert (before.tokenizer.chat_template, load("maker/tiny").tokenizer.chat_template) == (tiny.TEMPLATE, "New")
    assert load("maker/tiny", local_files_only=True).tokenizer.chat_template == "New"


@pytest.mark.parametrize(
    ("status", "code", "said", "cause"),
    [
        (401, "", 'User Access Token "mine" is expired', "expired or invalid"),
        (401, "", "Invalid credentials in Authorization header", "expired or invalid"),
        (401, "", "Invalid username or password.", "spelling"),
        (403, "", "Please enable access to public gated repositories in your fine-grained token settings", "Grant"),
        (403, "", "Access to this resource is disabled.", "has been disabled"),
        (403, "GatedRepo", "Access is restricted. You must have permission.", "its terms"),
        (403, "", "", "firewall"),
        (404, "RevisionNotFound", "", "has no such revision"),
        (404, "", "", "spelling"),
        (429, "", "", "unavailable"),
    ],
)
def test_each_refusal_gets_its_own_cause(hub, status, code, said, cause):
    hub.refusal = status, {"X_Error_Code": code, "X_Error_Message": said}
    with pytest.raises(SelfSpecError, match=cause):
        load("maker/tiny")


def test_no_token_is_written(hub, adapter_folder, tmp_path):
    secret = "hf_made_up"
    model = load("maker/tiny", adapter=adapter_folder, token=secret)
    model.tokenizer.save_pretrained(tmp_path / "out")
    model.base.save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "out/head")
    torch.save(model, file := io.BytesIO())
    written = [file.getvalue(), repr(vars(model)).encode(), *read_all(tmp_path / "out").values()]
    assert not any(secret.encode() in content for content in written)
    assert copy.deepcopy(model).tokenizer.chat_template == tiny.TEMPLATE
    broken = secret + "\n"
    for attempt in (lambda: load("maker/other", token=broken), lambda: model.push_to_hub("me/head", token=broken)):
        with pytest.raises(SelfSpecError) as caught:
            attempt()
        assert secret not in "".join(traceback.format_exception(caught.value))


def test_an_edited_card_is_uploaded_and_saved(hub, adapter_folder, tmp_path):
    card = shutil.copytree(adapter_folder, tmp_path / "head") / "README.md"
    for note in ("My notes.", "Plus de détails."):
        card.write_bytes(card.read_bytes() + note.encode())
        push_adapter(load_adapter(card.parent), "me/head", token=TOKEN)
        assert hub.files("me/head")["README.md"] == card.read_bytes()
    load("maker/tiny", adapter="me/head").save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/README.md").read_bytes() == card.read_bytes()
    assert b'"relative": null' in hub.files("me/head")["selfspec_config.json"]
    assert not any(b"llama0" in content for content in hub.files("me/head").values())


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("rejected", [["license"], ["base_model"], ["license", "base_model"]])
def test_metadata_that_the_hub_rejects_does_not_fail_the_upload(hub, adapter_folder, tmp_path, rejected, is_edited):
    adapter, lines = load_adapter(adapter_folder), {"license": "license: odd", "base_model": "base_model: a/b"}
    save_adapter(adapter.with_base(adapter.config.base.model_copy(update={"name": "a/b", "license": "odd"})), tmp_path)
    with (tmp_path / "README.md").open("a") as file:
        file.write("Mine" * is_edited)
    hub.rejected = [lines[key] for key in rejected]
    push_adapter(load_adapter(tmp_path), "me/head", token=TOKEN)
    (tmp_path / "README.md").write_bytes(card := hub.files("me/head")["README.md"])
    assert [key for key, line in lines.items() if line.encode() not in card] == rejected and b"| odd |" in card
    assert (load_adapter(tmp_path).card is not None) == is_edited
