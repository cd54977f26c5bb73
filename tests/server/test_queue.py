import gc
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from selfspec.model import SelfSpecModel
from selfspec.server.answers import Answer
from tests import tiny
from tests.server.running import HELLO, expected, held, running, wait_until


def wait_for_requests(served, count):
    wait_until(lambda: served.raw("/health")[1] == {"status": "ok", "requests": count})


def send(served, **fields):
    """A request whose answer is not read."""
    connection = http.client.HTTPConnection("127.0.0.1", served.client.base_url.port)
    body = {"messages": HELLO, "max_tokens": 400, "logit_bias": {tiny.EOS: -100}} | fields
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    return connection


def test_sixteen_get_their_own_answers_and_one_more_a_429(served, stock):
    chats = [[{"role": "user", "content": f"Question {n}"}] for n in range(16)]

    def ask(n):
        fields = {"messages": chats[n], "seed": n, "temperature": n % 3 / 2, "max_tokens": 12}
        if n % 2:
            return served.text(**fields)
        return "".join(chunk.choices[0].delta.content or "" for chunk in served.chat(**fields, stream=True))

    with ThreadPoolExecutor(16) as pool, held(served) as (gate, _):
        answers = pool.map(ask, range(16))
        wait_for_requests(served, 16)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.chat()
        gate.set()
        answers = list(answers)
    for n, answer in enumerate(answers):
        sampling = {"do_sample": True, "temperature": n % 3 / 2} if n % 3 else {}
        assert answer == expected(stock, chats[n], 12, n, **sampling)
    wait_for_requests(served, 0)
    wait_until(lambda: not served.server.monitor.open)
    gc.collect()
    assert sum(type(thing) is Answer for thing in gc.get_objects()) <= 1  # the worker's last


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_the_model_at_the_next_token_and_a_place_in_the_queue_at_once(served, stock, stream):
    with held(served) as (gate, steps):
        first = send(served, stream=stream)
        wait_until(lambda: 5 in steps)
        second = send(served, stream=stream)
        wait_until(lambda: served.server.worker.waiting)
        second.close()
        wait_for_requests(served, 1)
        first.close()
        wait_for_requests(served, 0)
        gate.set()
        assert served.text(max_tokens=3) == expected(stock, length=3)
    assert steps == [0, 1, 2, 3, 4, 5, 0, 1, 2]


def test_a_stream_arrives_while_the_model_writes(served):
    with held(served) as (gate, _):
        chunks = served.chat(stream=True, logit_bias={"64": 100})
        assert next(filter(None, (chunk.choices[0].delta.content for chunk in chunks))).startswith("a")
        gate.set()
        assert list(chunks)[-1].choices[0].finish_reason == "length"


def test_stopping_tells_those_who_wait(model_folder):
    with running(SelfSpecModel.from_pretrained(model_folder, device="cpu")) as served, held(served):
        connections = [send(served), send(served)]
        wait_for_requests(served, 2)
        served.server.stop()
        for connection in connections:
            assert connection.getresponse().status == 503
            connection.close()
