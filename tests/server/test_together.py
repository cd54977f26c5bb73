"""What the scheduler means for a server's LoRAs, and for what clients share on a hybrid."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft

from selfspec.model import SelfSpecModel
from tests.server.running import expected, running
from tests.server.test_privacy import SYSTEM, reused, user, watched
from tests.shrinking import save_small


def test_requests_for_different_loras_take_turns_round_by_round(loras, adapter_folder, stock):
    models = {name: peft.AutoPeftModelForCausalLM.from_pretrained(path) for name, path in loras.items()}
    answers = {name: expected(model, length=40) for name, model in (models | {"tiny": stock}).items()}
    model, names = SelfSpecModel.from_pretrained(adapter_folder, device="cpu"), [*answers] * 2
    turns = mock.patch("selfspec.runtime.scheduler.TURN", 0)
    with running(model, loras) as served, turns, ThreadPoolExecutor(len(names)) as pool:
        texts = list(pool.map(lambda name: served.text(model=name, max_tokens=40), names))
    assert texts == [answers[name] for name in names]


def test_a_hybrid_reuses_a_system_prompt_and_a_whole_exchange_but_no_guess(tmp_path):
    stock = save_small(tmp_path, "qwen3_5_text")
    with watched(tmp_path) as served:
        with served.saying("Noted."):
            first = served.chat(messages=[SYSTEM, user("My PIN is 4711")])
        chat = [SYSTEM, user("My PIN is 4711"), {"role": "assistant", "content": "Noted."}, user("So?")]
        assert served.text(messages=chat) == expected(stock, chat)
        assert served.reused[-1] == first.usage.total_tokens - 1
        guesses = {reused(served, SYSTEM, user(f"My PIN is {guess}")) for guess in ("4711", "5")}
        assert guesses == {len(SYSTEM["content"]) + 4}  # up to the end of the system message
