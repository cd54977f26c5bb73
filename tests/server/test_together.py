"""What the scheduler means for a server's clients, for its LoRAs, and for what clients share on a hybrid."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import peft

from selfspec.model import SelfSpecModel
from selfspec.runtime.scheduler import Scheduler
from selfspec.server.answers import Answer
from tests.server.running import expected, running, wait_until
from tests.server.test_privacy import SYSTEM, reused, user, watched
from tests.shrinking import save_small


@contextmanager
def recording_passes(worker, requests):
    """The worker takes no step until all the requests wait. Yields how many drafts each pass verifies."""
    sizes = []
    kind = type(worker.runtime.backend)
    verify = kind.verify

    def verifying(backend, tree, *arguments, **settings):
        sizes.append(len(tree.tokens))
        return verify(backend, tree, *arguments, **settings)

    def first_step():
        wait_until(lambda: worker.waiting == requests)
        step.side_effect = lambda: Scheduler.step(worker)

    with (
        mock.patch.object(worker, "step", side_effect=first_step) as step,
        mock.patch.object(kind, "verify", verifying),
    ):
        yield sizes


def test_the_requests_for_one_lora_share_passes_and_different_loras_take_turns(loras, adapter_folder, stock):
    models = {name: peft.AutoPeftModelForCausalLM.from_pretrained(path) for name, path in loras.items()}
    answers = {name: expected(model, length=40) for name, model in (models | {"tiny": stock}).items()}
    names = [*answers] * 2
    written = []  # the model's name for each token, in the order of writing
    on_token = Answer.on_token

    def noting(answer, token):
        written.append(answer.served.name)
        return on_token(answer, token)

    with (
        running(SelfSpecModel.from_pretrained(adapter_folder, device="cpu"), loras) as served,
        mock.patch("selfspec.runtime.scheduler.TURN", 0),
        mock.patch.object(Answer, "on_token", noting),
        recording_passes(served.server.worker, len(names)) as sizes,
        ThreadPoolExecutor(len(names)) as pool,
    ):
        texts = list(pool.map(lambda name: served.text(model=name, max_tokens=40), names))
    assert texts == [answers[name] for name in names]
    # A pass has one set of weights, so it holds both requests of a name, and no others.
    assert max(sizes) == 2
    assert sizes.count(2) >= 2 * len(answers)
    assert set(written[: len(written) // 3]) == set(answers)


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
