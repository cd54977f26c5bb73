"""Replies that could hold the server up: those that nobody reads, and those with very many logprobs."""

import json
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import openai
import pytest
import torch

from selfspec.runtime.task import score
from selfspec.server.logprobs import Speller
from selfspec.server.transport import Connection
from tests.server.running import expected, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

ECHO = {"model": "tiny", "prompt": "Ebb and flow", "echo": True, "logprobs": 1, "max_tokens": 0}


@contextmanager
def unread(served, stream):
    """Yields a client's socket, once a reply that no buffer can hold has begun to wait for it."""
    body = json.dumps(ECHO | {"stream": stream})
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    large = mock.patch.object(Speller, "_text", return_value="a" * (1 << 20))
    pausing = mock.patch.object(Connection, "pause_writing", autospec=True, side_effect=Connection.pause_writing)
    with large, pausing as paused, socket.create_connection(("127.0.0.1", served.client.base_url.port)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_until(lambda: paused.called)
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(served, stock, stream):
    served.log.clear()
    with mock.patch("selfspec.server.transport.MAX_STALL_SECONDS", 0.05), unread(served, stream):
        wait_until(lambda: any(" 499 " in line for line in served.log))
        assert served.server.api.open_requests == 0
    assert served.text() == expected(stock)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_late_keeps_its_place_and_gets_it_all(served, stream):
    with unread(served, stream) as client:
        assert served.raw("/health")[1]["requests"] == 1
        reply = b"".join(iter(lambda: client.recv(1 << 20), b""))
    assert b"[DONE]" in reply[-20:] if stream else json.loads(reply.partition(b"\r\n\r\n")[2])["usage"]


def test_a_client_that_reads_slowly_is_not_dropped():
    connection = mock.Mock()
    connection.transport.get_write_buffer_size.return_value = 99
    Connection._drop_if_stalled(connection, 100)
    connection.transport.abort.assert_not_called()
    connection._expect_reading.assert_called_once()


@pytest.mark.parametrize("stream", [False, True])
def test_other_requests_are_answered_while_logprobs_are_spelled(served, stream):
    spelling, gate = threading.Event(), threading.Event()

    def slowly(token):
        spelling.set()
        assert gate.wait(60)
        return "a"

    with ThreadPoolExecutor() as pool, mock.patch.object(Speller, "_text", side_effect=slowly):
        reply = pool.submit(lambda: list(served.client.completions.create(**ECHO, stream=stream)))
        assert spelling.wait(60)
        assert served.raw("/health")[0] == 200
        gate.set()
        assert reply.result()


def test_the_logprobs_of_all_a_requests_answers_have_a_limit(served):
    fields = {"top_logprobs": 4, "n": 2, "extra_body": {"ignore_eos": True}}
    with mock.patch("selfspec.server.preparing.MAX_LOGPROBS", 100):
        assert served.chat(**fields, max_tokens=10).usage.completion_tokens == 20
        assert served.chat(**fields, max_tokens=None).usage.completion_tokens == 20
        with pytest.raises(openai.BadRequestError, match="Lower max_completion_tokens to 10,"):
            served.chat(**fields, max_tokens=None, max_completion_tokens=11)
        with pytest.raises(openai.BadRequestError, match="Lower max_tokens to 10,"):
            served.client.completions.create(model="tiny", prompt=["a", "b"], logprobs=4, max_tokens=11)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("logit", [math.nan, math.inf])
def test_a_model_that_overflows_on_an_echoed_prompt_gives_an_error(served, stream, logit):
    def overflowing(logits, *arguments):
        return score(logits.index_fill(1, torch.tensor([7]), logit), *arguments)

    with (
        mock.patch("selfspec.runtime.scheduler.score", overflowing),
        pytest.raises(openai.APIError, match="overflowed"),
    ):
        list(served.client.completions.create(**ECHO, stream=stream))
