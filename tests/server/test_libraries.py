"""Agents, evaluations and load tests, each through its own library in its default form."""

import asyncio
import json
import subprocess
import sys

import pytest

from selfspec.model import SelfSpecModel
from tests.server.running import running
from tests.server.test_schemas_and_tools import WIND, Tide, tagged

RESULT = '{"port": {"name": "Brest"}, "is_high": true}'


def wind(port: str) -> str:
    """The wind at a port."""
    return f"Force 7 at {port}"


@pytest.fixture
def served(roomy, monkeypatch):
    for maker, url in (("OPENAI", str(roomy.client.base_url)), ("ANTHROPIC", roomy.root)):
        monkeypatch.setenv(f"{maker}_BASE_URL", url)
        monkeypatch.setenv(f"{maker}_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would send traces to OpenAI
    return roomy


def test_openai_agents_calls_a_tool_and_returns_a_typed_result(served):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        "Pilot", instructions="Be brief.", model="tiny", tools=[agents.function_tool(wind)], output_type=Tide
    )

    async def run():
        whole = await agents.Runner.run(agent, "The tide?")
        streamed = agents.Runner.run_streamed(agent, "The tide?")
        assert [event async for event in streamed.stream_events()]
        return [whole.final_output, streamed.final_output]

    with served.saying(*[f"<think>Hm.</think>{tagged(WIND)}", RESULT] * 2) as prompts:
        assert asyncio.run(run()) == [Tide.model_validate_json(RESULT)] * 2
    assert prompts[:2] == prompts[2:]
    assert "<think>Hm.</think>" in prompts[1] and "Force 7 at Brest" in prompts[1]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("model", ["openai:tiny", "openai-chat:tiny", "anthropic:tiny", "native"])
def test_pydantic_ai_calls_a_tool_and_returns_a_typed_result(served, model, streams):
    from pydantic_ai import Agent, NativeOutput

    is_native = model == "native"
    agent = Agent(
        "openai:tiny" if is_native else model, tools=[wind], output_type=NativeOutput(Tide) if is_native else Tide
    )

    async def run():
        if not streams:
            return (await agent.run("The tide?")).output
        async with agent.run_stream("The tide?") as result:
            return await result.get_output()

    with served.saying(tagged(WIND), RESULT if is_native else tagged(("final_result", RESULT))) as prompts:
        assert asyncio.run(run()) == Tide.model_validate_json(RESULT)
    assert len(prompts) == 2 and "Force 7 at Brest" in prompts[1]


def test_lm_eval_scores_a_multiple_choice_task_as_on_stock_transformers(model_folder, tmp_path, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports each load to Hugging Face
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    no_tasks = TaskManager(include_defaults=False)  # it would read thousands of files
    rows = [
        {"question": f"{n} + 1 =", "choices": [str(n + step) for step in (-9, 1, 30)], "gold": 1} for n in range(8)
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "sums", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "gold"}
    task["dataset_kwargs"] = {"data_files": str(tmp_path / "sums.jsonl"), "cache_dir": str(tmp_path)}

    def evaluate(model, /, **arguments):
        results = lm_eval.simple_evaluate(
            model, arguments, [dict(task)], batch_size=8, device="cpu", bootstrap_iters=0, task_manager=no_tasks
        )
        scores = [score for sample in results["samples"]["sums"] for score in sample["filtered_resps"]]
        return results["results"]["sums"]["acc,none"], *zip(*scores, strict=True)

    with running(SelfSpecModel.from_pretrained(model_folder, device="cpu")) as served:
        url = f"{served.client.base_url}completions"
        ours = evaluate(
            "local-completions",
            model="tiny",
            base_url=url,
            tokenizer=str(model_folder),
            tokenizer_backend="huggingface",
        )
    accuracy, logprobs, are_greedy = evaluate("hf", pretrained=str(model_folder))
    assert ours == (accuracy, pytest.approx(logprobs, abs=1e-4), are_greedy)


def test_guidellm_gets_the_lengths_that_it_asks_for(served, model_folder, tmp_path):
    pytest.importorskip("guidellm")
    options = {
        "backend": f"kind=openai_http,target={served.root},model=tiny",
        "profile": "kind=concurrent,streams=2",
        "constraint": "kind=max_requests,count=4",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=40",
        "tokenizer": f"kind=huggingface_auto,model={model_folder}",
    }
    command = [sys.executable, "-m", "guidellm", "run", *(f"--{name}={value}" for name, value in options.items())]
    with served.saying("Short."):
        subprocess.run(command, cwd=tmp_path, check=True)
    requests = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"][0]["requests"]
    assert ([request["output_tokens"] for request in requests["successful"]], requests["errored"]) == ([40] * 4, [])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_langchain_sends_a_batch_of_prompts(served):
    llm = pytest.importorskip("langchain_openai").OpenAI(model="tiny", temperature=0, max_tokens=8)
    alone = [served.client.completions.create(model="tiny", prompt=prompt, max_tokens=8) for prompt in "abc"]
    assert llm.batch(list("abc")) == [answer.choices[0].text for answer in alone]
