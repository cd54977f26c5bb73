import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from selfspec import SelfSpecError
from selfspec.loading.sharing import NeedsStockWeights
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.models.packing import packed_matrices
from selfspec.server.served_models import ServedModels
from tests import tiny
from tests.loading.fine_tunes import KINDS, lora, save_trained
from tests.server.running import expected, held, running, wait_until


@pytest.mark.parametrize("first", ["base", "tickets"])
def test_the_requests_model_chooses_the_lora(first, loras, model_folder, stock, caplog):
    answers = {name: expected(peft.AutoPeftModelForCausalLM.from_pretrained(path)) for name, path in loras.items()}
    assert len({*answers.values(), expected(stock)}) == 3
    answers |= {} if first == "base" else {"base": expected(stock)}
    answers["tiny"] = answers.get(first, expected(stock))
    with running(SelfSpecModel.from_pretrained(loras.get(first, model_folder), device="cpu"), loras) as served:
        assert {card.id for card in served.client.models.list()} == set(answers)
        assert served.client.models.retrieve(str(model_folder)).max_model_len == 512
        for name in [*answers, *reversed(answers)]:
            answer = served.chat(model=name)
            assert (answer.model, answer.choices[0].message.content) == (name, answers[name])
        assert served.text(model=None) == answers["tiny"]
    assert "cannot serve" not in caplog.text


QUICK = ("added tokens, saved ends, padded", "saved biases", "IA3")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)
def test_any_fine_tune_gives_its_own_tokens_beside_its_base(kind, tmp_path):
    folder, trained = KINDS[kind].save(tmp_path, torch.bfloat16)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    model = SelfSpecModel.from_pretrained(tmp_path / "base", device="cpu")
    if not KINDS[kind].is_on_kernel:
        with pytest.raises(NeedsStockWeights):
            ServedModels(model, "tiny", {"own": str(folder)})
        model = SelfSpecModel.from_pretrained(tmp_path / "base", device="cpu", pack=False, dtype=torch.float32)
    prompt = [5, 9, trained.config.vocab_size - 1]
    with running(model, {"own": str(folder)}) as served, ThreadPoolExecutor() as pool:
        names = served.server.models.served
        cases = [("own", trained, prompt), ("tiny", stock, prompt[:2])] * 2
        answers = list(pool.map(lambda case: complete(served, case[0], case[2]), cases))
        for (name, reference, ids), answer in zip(cases, answers, strict=True):
            tokens = reference.generate(input_ids=torch.tensor([ids]), max_new_tokens=12)[0, len(ids) :]
            assert answer == names[name].tokenizer.decode(tokens, skip_special_tokens=True)
    shared = [matrices(names[name].model) for name in ("own", "tiny")]
    assert shared[0] & shared[1]


def complete(served, name, ids):
    body = {"model": name, "prompt": ids, "max_tokens": 12, "temperature": 0}
    return served.client.post("/completions", body=body, cast_to=object)["choices"][0]["text"]


def matrices(model):
    return {*packed_matrices(model), *(weight.data_ptr() for weight in model.parameters() if weight.ndim == 2)}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(name, marks=() if name == "added tokens, tied" else pytest.mark.slow)
        for name, kind in KINDS.items()
        if kind.is_on_kernel
    ],
)
def test_a_quantised_base_gives_a_lora_the_logits_that_it_has_alone(kind, tmp_path):
    folder, ids = KINDS[kind].save(tmp_path)[0], tiny.prompts(9)["input_ids"]
    base, alone = (SelfSpecModel.from_pretrained(name, quantize="4bit") for name in (tmp_path / "base", folder))
    before = base(ids).logits
    beside = ServedModels(base, "tiny", {"own": str(folder)}).served["own"].model
    torch.testing.assert_close(beside(ids).logits, alone(ids).logits)
    assert torch.equal(base(ids).logits, before)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["4bit", "8bit", "aLoRA"])
def test_off_the_kernel_a_lora_writes_what_it_writes_alone(how, tmp_path):
    settings = {"alora_invocation_tokens": tiny.make_tokenizer().encode("<s>a:")} if how == "aLoRA" else {}
    folder, _ = save_trained(tmp_path, lora(**settings))
    arguments = {"pack": False, "device": "cpu", "quantize": how if "bit" in how else None}
    base, alone = (SelfSpecModel.from_pretrained(name, **arguments) for name in (tmp_path / "base", folder))
    answers = [expected(alone), expected(base)]
    assert answers[0] != answers[1]
    with running(base, {"own": str(folder)}) as served:
        assert [served.text(model=name) for name in ("own", "tiny")] == answers


@pytest.mark.parametrize("theirs", ["a copy", "a rounded copy", "a fine-tune", "gone"])
def test_a_lora_is_served_only_on_the_weights_that_it_was_trained_on(theirs, model_folder, tmp_path, caplog):
    folder, trained = save_trained(tmp_path, lora(), dtype=torch.bfloat16 if "rounded" in theirs else torch.float32)
    if theirs == "a fine-tune":
        trained.merge_and_unload().save_pretrained(tmp_path / "base")
    if theirs == "gone":
        shutil.rmtree(tmp_path / "base")
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    with pytest.raises(SelfSpecError, match="whose weights are not") if theirs == "a fine-tune" else nullcontext():
        ServedModels(model, "tiny", {"own": str(folder)})
    assert ("could not be compared" in caplog.text) == (theirs == "gone")


def test_loras_are_served_on_the_copy_that_base_names(model_folder, stock, tmp_path, caplog):
    folder, trained = save_trained(tmp_path, lora())
    shutil.rmtree(tmp_path / "base")
    model = SelfSpecModel.from_pretrained(folder, base=model_folder, device="cpu")
    with running(model, {"again": str(folder)}) as served:
        texts = [served.text(model=name) for name in ("tiny", "again", "base")]
    assert texts == [expected(trained), expected(trained), expected(stock)]
    assert "could not be compared" not in caplog.text


def test_a_lora_brings_its_own_chat_template(loras, model_folder, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "Ticket: {{ messages[0].content }}"
    tokenizer.save_pretrained(shutil.copytree(loras["tickets"], tmp_path / "own"))
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    with running(model, {"own": str(tmp_path / "own")}) as served, served.saying("") as prompts:
        served.chat(model="own")
        served.chat()
    assert prompts == ["Ticket: Hello", "<s>u:Hello</s><s>a:"]


def test_a_lora_that_cannot_share_the_base_is_refused_at_the_start(loras, model_folder, tmp_path):
    wide = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base", hidden_size=64))
    peft.get_peft_model(wide, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "wide")
    config = shutil.copytree(loras["tickets"], tmp_path / "pissa") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    (shutil.copytree(loras["tickets"], tmp_path / "bare") / "adapter_model.safetensors").unlink()
    for name, path, words in [
        ("a", tmp_path / "wide", "whose weights are not those of"),
        ("a", tmp_path / "pissa", "changes its base's weights"),
        ("a", tmp_path / "bare", "adapter_model.safetensors"),
        ("a", model_folder, "is not a LoRA"),
        ("a", tmp_path / "missing", "missing"),
        ("tiny", loras["tickets"], "Two models are named tiny"),
    ]:
        with pytest.raises(SelfSpecError, match=words):
            ServedModels(
                SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=False), "tiny", {name: str(path)}
            )


@pytest.mark.parametrize("file", ["generation config", "tokenizer", "chat template"])
def test_a_lora_stops_at_its_own_end_of_turn(file, loras, model_folder, tmp_path):
    folder, tokenizer = shutil.copytree(loras["tickets"], tmp_path / "own"), tiny.make_tokenizer()
    if file == "generation config":
        GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids("<other>")).save_pretrained(folder)
    else:
        tokenizer.eos_token = "<other>" if file == "tokenizer" else "</s>"
        tokenizer.chat_template = tiny.TEMPLATE.replace("</s>", "</s>" if file == "tokenizer" else "<other>")
        tokenizer.save_pretrained(folder)
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    with running(model, {"again": str(folder)}) as served, served.saying("Four.<other>And?"):
        assert [served.text(model=name) for name in ("tiny", "again", "base")] == ["Four.", "Four.", "Four.And?"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["kasa", "olora", "a saved embedding", "an unchanged embedding"])
def test_a_base_is_served_only_if_its_weights_are_its_own(how, model_folder, tmp_path):
    settings = {"kasa": {"kasa_config": peft.KasaConfig()}, "olora": {"init_lora_weights": "olora"}}.get(how, {})
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    base.get_input_embeddings().weight.data[5] += how == "a saved embedding"
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    tuned.save_pretrained(tmp_path, save_embedding_layers="embedding" in how)
    models = ServedModels(SelfSpecModel.from_pretrained(tmp_path, device="cpu"), "tuned", {})
    assert ("base" in models.served) == (how == "an unchanged embedding")


@pytest.mark.parametrize("first", ["base", "text"])
def test_a_wrapper_takes_loras_of_either_class(first, tmp_path):
    text = tiny.SIZES | {"num_hidden_layers": 2, "head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}": 4 for part in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text | {"eos_token_id": tiny.EOS}, vision_config=vision)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    answers = {}
    for name, kind in (("text", AutoModelForCausalLM), ("whole", AutoModelForImageTextToText)):
        tuned = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), lora(init_lora_weights=False))
        tuned.save_pretrained(tmp_path / name)
        answers[name] = expected(tuned, length=8)
    model = SelfSpecModel.from_pretrained(tmp_path / first, device="cpu")
    with running(model, {name: str(tmp_path / name) for name in answers}) as served:
        assert {name: served.text(model=name, max_tokens=8) for name in answers} == answers


def test_a_name_drafts_with_the_head_that_was_trained_for_its_lora(loras, adapter_folder, tmp_path):
    head = tiny.train_adapter(loras["tickets"], tmp_path / "head")
    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")
    runtime, stock = runtime_of(model), peft.AutoPeftModelForCausalLM.from_pretrained(loras["tickets"])
    usual = runtime.adapter
    with running(model, {"own": str(head)}) as served:
        assert served.text(model="own") == expected(stock)
        assert runtime.adapter.config.base.name == loras["tickets"]
        served.chat()
        assert runtime.adapter is usual
    with pytest.raises(SelfSpecError, match=r"is a head for .*, which is not a LoRA"):
        ServedModels(SelfSpecModel.from_pretrained(adapter_folder, device="cpu"), "tiny", {"a": str(adapter_folder)})


@pytest.mark.parametrize("name", ["live", "tiny"])
def test_a_changed_lora_is_loaded_again_with_no_request_lost(name, loras, model_folder, stock, tmp_path):
    old, new = (expected(peft.AutoPeftModelForCausalLM.from_pretrained(path)) for path in loras.values())
    folder = str(shutil.copytree(loras["tickets"], tmp_path / "live"))
    model = SelfSpecModel.from_pretrained(folder if name == "tiny" else model_folder, device="cpu")
    others = {"live": folder} if name == "live" else {}
    with running(model, others, max_running=1) as served, ThreadPoolExecutor() as pool:
        served.server.reload()
        assert served.log == ["No LoRA's folder has changed."]
        with held(served) as (_, steps):
            answers = [pool.submit(served.text, model=name) for _ in range(2)]
            wait_until(lambda: 5 in steps and served.server.worker.waiting)
            shutil.copytree(loras["poems.v2"], folder, dirs_exist_ok=True)
            reloading = pool.submit(served.server.reload)
        reloading.result()
        assert [answer.result() for answer in answers] == [old, old]
        assert served.text(model=name) == new
        for source, answer in (("tickets", old), ("poems.v2", new)):
            wait_until(lambda: not served.server.monitor.open)
            shutil.copytree(loras[source], folder, dirs_exist_ok=True)
            served.server.reload()
            assert (served.text(model=name), served.text(model="base" if name == "tiny" else "tiny")) == (
                answer,
                expected(stock),
            )
        kept = {state.backend.parts.model for state in runtime_of(model)._backends.values()}
        assert kept <= {one.model for one in served.server.models.served.values()}


@pytest.mark.parametrize("pack", [True, False])
def test_a_broken_new_version_leaves_the_old_one(loras, model_folder, stock, tmp_path, pack):
    folder, old = tmp_path / "live", expected(peft.AutoPeftModelForCausalLM.from_pretrained(loras["poems.v2"]))
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"

    def configure(**changes):
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    breaks = [
        lambda: weights.write_bytes(weights.read_bytes()[:-9]),
        lambda: config.write_text("{"),
        lambda: configure(r=3),
        lambda: configure(init_lora_weights="pissa"),
        lambda: save_file({key: value / 0 for key, value in load_file(weights).items()}, weights),
        lambda: shutil.rmtree(folder),
    ]
    shutil.copytree(loras["poems.v2"], folder)
    with running(
        SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=pack), {"live": str(folder)}
    ) as served:
        for count, damage in enumerate(breaks, 1):
            shutil.copytree(loras["tickets"], folder, dirs_exist_ok=True)
            damage()
            served.server.reload()
            assert sum("live stays as it was" in line for line in served.log) == count
            assert (served.text(model="live"), served.text()) == (old, expected(stock))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("pack", [True, False])
def test_a_new_version_may_add_tokens(pack, tmp_path):
    (old, _), (new, trained) = (KINDS[kind].save(tmp_path / kind) for kind in ("plain", "added tokens"))
    model = SelfSpecModel.from_pretrained(tmp_path / "plain/base", device="cpu", pack=pack)
    with running(model, {"live": str(old)}) as served:
        before = served.text()
        shutil.copytree(new, old, dirs_exist_ok=True)
        served.server.reload()
        tokens = trained.generate(input_ids=torch.tensor([[261]]), max_new_tokens=12)[0, 1:]
        tokenizer = served.server.models.served["live"].tokenizer
        assert complete(served, "live", [261]) == tokenizer.decode(tokens, skip_special_tokens=True)
        assert served.text() == before
