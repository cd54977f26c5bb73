import io
import json
import re
from unittest import mock

import pytest
import torch
import typer
from transformers import AutoModelForCausalLM

from selfspec.adapter.files import load_adapter
from selfspec.cli import app
from selfspec.cli.conversation import COLOURS
from selfspec.decoding.backend import Backend
from selfspec.decoding.text import Source
from selfspec.model import SelfSpecModel
from selfspec.runtime.tuning import measure_costs
from selfspec.training.text_plans import TextPlanner
from tests import tiny


def stock_answer(folder, messages, **arguments):
    tokenizer = tiny.make_tokenizer()
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    base = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(3)
    return tokenizer.decode(
        base.generate(**inputs, **arguments)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_generate_prints_stocks_text_and_then_the_figures(cli, model_folder, adapter_folder, temperature):
    options = ("--max-new-tokens", 30, "--temperature", temperature, "--seed", 3, "--device", "cpu")
    status, text, messages = cli("generate", "Hello", "--adapter", adapter_folder, *options)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    assert (status, text) == (0, stock_answer(model_folder, [user("Hello")], max_new_tokens=30, **sampling) + "\n")
    assert re.search(r"(^|\n)\n30 tokens, [\d.]+ tokens/s, [\d.]+ tokens a round", messages)


def test_show_drafts_only_adds_colour(cli, adapter_folder):
    command = ("generate", "Hello", "--model", adapter_folder, "--speculation", "tree", "--max-new-tokens", 60)
    coloured = cli(*command, "--show-drafts")[1]
    assert {"32", "39"} <= set(re.findall(r"\x1b\[(\d+)m", coloured))
    assert re.sub(r"\x1b\[\d+m", "", coloured) == cli(*command)[1]


def test_each_source_has_a_colour_of_its_own():
    assert len({COLOURS[source] for source in Source}) == len(Source)


def test_generate_reads_a_dash_from_stdin(cli, model_folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Two\nlines\n"))
    command = ("generate", "-", "--model", model_folder, "--max-new-tokens", 8, "--device", "cpu")
    assert cli(*command)[1] == stock_answer(model_folder, [user("Two\nlines")], max_new_tokens=8) + "\n"
    assert "The prompt is empty" in cli(*command)[2]


def test_chat_keeps_its_cache(cli, model_folder, adapter_folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("A long first question\n\nMore\n/reset\nHi\n/exit\nunread\n"))
    with mock.patch.object(Backend, "fill", autospec=True, side_effect=Backend.fill) as prefill:
        status, text, _ = cli("chat", "--model", adapter_folder, "--max-new-tokens", 8, "--device", "cpu")
    first = stock_answer(model_folder, [user("A long first question")], max_new_tokens=8)
    turns = [user("A long first question"), {"role": "assistant", "content": first}, user("More")]
    answers = [first, *(stock_answer(model_folder, messages, max_new_tokens=8) for messages in (turns, [user("Hi")]))]
    assert (status, text) == (0, "".join(answer + "\n" for answer in answers))
    assert prefill.call_args_list[-2].args[2][0] >= len("A long first question")


def test_train_reports_each_exit_and_names_its_folder(cli, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, text, messages = cli("train", "--model", model_folder, "--minutes", 0.05, "--exit-layers", "1,3")
    assert (status, text) == (0, "")
    config = load_adapter(tmp_path / f"{model_folder.name}-selfspec").config
    assert [exit.layer for exit in config.exits] == [1, 3]
    assert all(
        words in messages
        for words in (f"{config.default_exit} (default)", "agreement", "predicted", "Measured", "with no head")
    )


def test_a_messy_file_gives_the_same_adapter_as_a_clean_one(cli, model_folder, tmp_path):
    rows = [(f"Qué es {n}?", f"Es {n}.") for n in range(12)]
    (tmp_path / "clean.jsonl").write_text("".join(json.dumps({"prompt": p, "answer": a}) + "\n" for p, a in rows))
    messy = "My prompts\r\n\r\n Prompt ;ANSWER\r\n" + "".join(f"{p};{a}\r\n;\r\n" for p, a in rows)
    (tmp_path / "messy.csv").write_bytes(messy.encode("utf-16"))
    heads = []
    for name, options in (("clean.jsonl", ["--keep-answers"]), ("messy.csv", ["--keep-answers"]), ("messy.csv", [])):
        output = tmp_path / f"head{len(heads)}"
        assert (
            cli(
                "train",
                "--model",
                model_folder,
                "--data",
                tmp_path / name,
                "--tokens",
                200,
                "--output",
                output,
                *options,
            )[0]
            == 0
        )
        heads.append((output / "exit-1/adapter_model.safetensors").read_bytes())
    assert heads[0] == heads[1] != heads[2]


@pytest.mark.parametrize("data", [[], ["--data", "a.jsonl", "--answer-column", "reply"]])
def test_train_reads_the_system_prompt_and_the_named_answers(cli, model_folder, tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "A", "reply": "Yes"}, {"prompt": "B", "reply": "No", "system": "Its own"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with mock.patch("selfspec.training.run.Trainer", side_effect=KeyboardInterrupt) as trainer:
        cli("train", "--model", model_folder, "--system", "Be brief", *data)
    plans = next(part for part in trainer.call_args.args if isinstance(part, TextPlanner)).training(0, 1, 0)
    texts = {
        tiny.make_tokenizer().decode([token for step in next(plans) for token in getattr(step, "tokens", ())])
        for _ in range(2)
    }
    if data:
        assert texts == {"<s>s:Be brief</s><s>u:A</s><s>a:Yes", "<s>s:Its own</s><s>u:B</s><s>a:No"}
    else:
        assert all(text.startswith("<s>s:Be brief</s><s>u:") for text in texts)


@pytest.mark.slow
def test_bench(cli, adapter_folder, tmp_path):
    tasks = ["translation", "summarization", "qa", "math_reasoning", "rag", "writing", "coding"]
    (tmp_path / "p.jsonl").write_text(
        "".join(json.dumps({"category": t, "turns": [f"On {t}", "More"]}) + "\n" for t in tasks)
    )
    files = ("--prompts", tmp_path / "p.jsonl", "--json", tmp_path / "r.json", "--plot", tmp_path / "r.png")
    status, _, messages = cli(
        "bench", "--model", adapter_folder, "--max-new-tokens", 8, "--peers", "--device", "cpu", *files
    )
    assert status == 0, messages
    report = json.loads((tmp_path / "r.json").read_text())
    assert set(report["auto_by_task"]) == {*tasks[:5], "chat"}
    assert set(report["auto_over"]) == {"stock", "off", "no head", "prompt lookup", "early exit"}
    assert [report["contestants"][name]["same_output"] for name in ("off", "no head", "auto")] == [7, 7, 7]
    assert report["contestants"]["off"]["tokens_per_round"] == 1
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_auto_finds_what_tune_stored(cli, adapter_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("selfspec.runtime.tuning.measure_costs", measure_costs)  # fresh costs must differ
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    status, _, messages = cli(
        "tune", "--model", adapter_folder, "--max-new-tokens", 8, "--per-task", 1, "--json", tmp_path / "r.json"
    )
    assert status == 0, messages
    report = json.loads((tmp_path / "r.json").read_text())
    assert {"off", "sequoia", "spectr-block"} < {setup["name"] for setup in report["setups"]}
    assert SelfSpecModel.from_pretrained(adapter_folder)._runtime.tuning.model_dump() == report["tuning"]
    assert list(tmp_path.glob("tuning-*.png"))
    next(tmp_path.glob("tuning-*.json")).write_text("{}")
    assert SelfSpecModel.from_pretrained(adapter_folder)._runtime.tuning.model_dump() != report["tuning"]
    assert "measured afresh" in caplog.text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate Hi --model ./no/such/folder", "neither a folder nor a Hub id"),
        ("generate Hi --model .", "neither a model nor an adapter"),
        ("generate Hi --model MODEL --speculation tre", "Did you mean 'tree'"),
        ("generate Hi --model MODEL --temperature inf", "finite"),
        ("train --model MODEL --exit-layers 4", "choose from 1 to 3"),
        ("train --model MODEL --exit-layers 0", "choose from 1 to 3"),
        ("train --model MODEL --exit-layers one", "whole numbers"),
        ("train --model MODEL --exit-layers 1,1", "twice"),
        ("train --model MODEL --tokens 5 --minutes 1", "one budget"),
        ("train --model MODEL --minutes 0", "minutes"),
        ("train --model MODEL --recipe recipe.yaml", "lerning_rate"),
        ("train --model MODEL --column text", "need --data"),
        ("train --model MODEL --answer-column reply", "need --data"),
        ("train --model MODEL --tracker abacus", "tracker abacus"),
        ("train --model ./absent --data broken.jsonl", "line 2"),
        ("bench --model MODEL --plot absent/plot.png", "does not exist"),
        ("bench --model MODEL --plot plot.doc", ".png"),
        ("export . --model MODEL", "not empty"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    cli, adapter_folder, model_folder, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text("lerning_rate: 1")
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    model = model_folder if command.startswith("train") else adapter_folder
    status, text, messages = cli(*[model if word == "MODEL" else word for word in command.split()])
    assert (status, text) == (1, "")
    assert message in messages.splitlines()[-1]
    assert "Traceback" not in messages
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("--top-p 0.6", {"do_sample": True, "top_p": 0.6}),
        ("--top-k 5 --temperature 1.5", {"do_sample": True, "top_k": 5, "temperature": 1.5}),
        ("--repetition-penalty 3", {"repetition_penalty": 3.0}),
    ],
)
def test_sampling_flags_mean_what_they_do_in_stock(cli, model_folder, flags, arguments):
    text = cli("generate", "Hi", "--model", model_folder, "--max-new-tokens", 30, "--seed", 3, *flags.split())[1]
    assert text == stock_answer(model_folder, [user("Hi")], max_new_tokens=30, **arguments) + "\n"


def test_the_help_is_whole_in_a_narrow_terminal(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name, command in typer.main.get_command(app).commands.items():
        status, text, _ = cli(name, "-h")
        flags = [flag for one in command.params for flag in (*one.opts, *one.secondary_opts) if flag.startswith("--")]
        assert status == 0 and "…" not in text and all(flag in text for flag in flags)


def test_kept_answers_are_learned_with_their_reasoning(cli, model_folder, tmp_path):
    reply = {"role": "assistant", "content": "Four.", "reasoning_content": "Two and two."}
    rows = [{"messages": [user("Sum?"), reply]}, {"prompt": "Sum?", "answer": "Four.", "reasoning": "Two and two."}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ("--data", tmp_path / "a.jsonl", "--keep-answers", "--output", tmp_path / "head")
    with mock.patch("selfspec.training.run.Trainer", side_effect=KeyboardInterrupt) as trainer:
        assert "Left out" not in cli("train", "--model", model_folder, *options)[2]
    plans = next(part for part in trainer.call_args.args if isinstance(part, TextPlanner)).training(0, 1, 0)
    for _ in rows:
        assert tiny.make_tokenizer().decode(next(plans)[1].tokens) == "<think>\nTwo and two.\n</think>\n\nFour."
