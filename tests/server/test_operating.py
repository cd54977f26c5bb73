"""What an operator relies on: the log, the metrics, who is let in, and a gentle stop."""

import itertools
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from selfspec.model import SelfSpecModel
from selfspec.server.access import Access
from tests.server.running import HELLO, expected, held, running, wait_until


@pytest.fixture(scope="module")
def model(model_folder):
    return SelfSpecModel.from_pretrained(model_folder, device="cpu")


def get(served, path, **headers):
    """Through the client's own connection, which sends no key by itself."""
    return served.client._client.get(served.root + path, headers=headers)


def metrics(served):
    families = text_string_to_metric_families(get(served, "metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_every_request_has_a_line_and_none_holds_a_clients_text(served):
    create = served.client.chat.completions.with_raw_response.create
    line = served.logged(create(model="tiny", messages=HELLO, max_tokens=3))
    times = r"waited [\d.]+ s, first token [\d.]+ s, total [\d.]+ s"
    assert re.fullmatch(
        rf"20\S+ \w+ POST /v1/chat/completions 200 tiny: 12 tokens in, 3 out, \d of them drafted, {times}, length",
        line,
    )
    with pytest.raises(openai.BadRequestError) as caught:
        create(model="tiny", messages=HELLO, extra_body={"a\nb": "secret"})
    assert re.search(
        r" 400 unsupported_parameter a%0Ab, total [\d.]+ s, refused$", served.logged(caught.value.response)
    )
    assert " GET /no%0Awhere 404 " in served.logged(get(served, "no%0Awhere"))
    with held(served) as (_, steps):
        with served.chat(stream=True) as stream:
            wait_until(lambda: 5 in steps)
        assert re.search(" 499 .*, hung up$", served.logged(stream.response))


def test_the_metrics_show_the_queue_at_once_and_a_request_only_at_its_end(model):
    with running(model, access=Access(has_metrics=True), max_running=1) as served, ThreadPoolExecutor() as pool:
        with held(served) as (_, steps):
            answers = [pool.submit(served.chat, user="secret") for _ in range(2)]
            wait_until(lambda: 5 in steps and served.server.worker.waiting)
            assert metrics(served) == {("selfspec_waiting",): 1, ("selfspec_running",): 1}
        assert [answer.result().usage.completion_tokens for answer in answers] == [24, 24]
        with pytest.raises(openai.NotFoundError):
            served.chat(model="secret")
        wait_until(lambda: len(served.log) == 3)
        found = metrics(served)
    assert (found["selfspec_requests_total", "200"], found["selfspec_requests_total", "404"]) == (2, 1)
    assert (found["selfspec_prompt_tokens_total", "tiny"], found["selfspec_generated_tokens_total", "tiny"]) == (
        24,
        48,
    )
    for name in ("wait_seconds", "first_token_seconds", "tokens_per_second", "tokens_per_round"):
        assert found[f"selfspec_{name}_count", "tiny"] == 2
    assert "secret" not in str(found)


def test_the_metrics_give_the_rate_of_acceptance(model):
    with running(model, access=Access(has_metrics=True)) as served, served.saying("abcabcabxabcabcaby"):
        with mock.patch.object(served.server.worker, "abandon") as ended:
            served.chat()
            wait_until(lambda: served.log)
        found = metrics(served)
    stats = ended.call_args.args[0].stats
    assert found["selfspec_drafted_tokens_total", "tiny"] == stats.drafted
    assert found["selfspec_accepted_tokens_total", "tiny"] == stats.accepted
    assert stats.accepted < stats.drafted


def test_a_client_cannot_read_the_metrics(served, model):
    refusal = get(served, "metrics")
    assert (refusal.status_code, "--metrics" in refusal.text) == (404, True)
    key, own = {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}
    relayed = {"X-Forwarded-For": "192.0.2.1"}
    with running(model, access=Access("a", has_metrics=True)) as served:
        assert [get(served, "metrics", **headers).status_code for headers in ({}, key, key | relayed)] == [
            401,
            200,
            403,
        ]
        with mock.patch("starlette.requests.Request.client", mock.Mock(host="192.0.2.1")):
            assert get(served, "metrics", **key).status_code == 403
    with running(model, access=Access("a", "b")) as served:
        assert [get(served, "metrics", **headers).status_code for headers in (key, own | relayed)] == [401, 200]


def test_on_loopback_only_known_hosts_and_sites_are_served(served, model):
    hosts = {"localhost:1": 200, "[::1]:1": 200, "app.localhost": 200, "a.example": 403, "127.0.0.1.example": 403}
    assert {host: get(served, "v1/models", Host=host).status_code for host in hosts} == hosts
    assert "access-control-allow-origin" not in get(served, "v1/models", Origin="http://a.example").headers
    with running(model, access=Access(proxies=["A.example"], origins=["http://a.example/"])) as lenient:
        assert get(lenient, "health", Host="a.example:8443").status_code == 200
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key,content-type"}
        for site, status in (("http://a.example", 200), ("http://b.example", 400)):
            preflight = lenient.client._client.options(lenient.root + "v1/messages", headers=asked | {"Origin": site})
            assert preflight.status_code == status
        refusal = get(lenient, "v1/models/none", Origin="http://a.example")
        assert refusal.headers["access-control-allow-origin"] == "http://a.example"


@pytest.mark.parametrize(
    ("path", "fields", "ping"),
    [
        ("completions", {"prompt": "Hello"}, ": ping"),
        (
            "chat/completions",
            {"messages": HELLO, "max_tokens": 9},
            '"delta": {}, "logprobs": null, "finish_reason": null',
        ),
        ("responses", {"input": "Hello", "max_output_tokens": 9}, "event: response.in_progress"),
        ("messages", {"messages": HELLO, "max_tokens": 9}, "event: ping"),
    ],
)
def test_a_silent_stream_is_pinged_with_its_protocols_own_event(served, path, fields, ping):
    asking = served.client._client.stream("POST", f"{served.root}v1/{path}", json=fields | {"stream": True})
    with mock.patch("selfspec.server.transport.PING_SECONDS", 0.01), held(served) as (gate, _), asking as response:
        lines = []
        for line in itertools.islice(response.iter_lines(), 20_000):
            lines.append(line)
            if ping in line and sum(ping in earlier for earlier in lines) == 3:
                gate.set()
        assert gate.is_set()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_a_connection_that_stalls_in_its_headers_is_closed_and_a_slow_answer_is_not(served, stock, before):
    address = ("127.0.0.1", served.client.base_url.port)
    with ThreadPoolExecutor() as pool, held(served) as (gate, steps):
        with mock.patch("selfspec.server.transport.MAX_HEADER_SECONDS", 1):
            answer = pool.submit(served.anthropic().messages.create, model="tiny", messages=HELLO, max_tokens=24)
            wait_until(lambda: 5 in steps)
            with socket.create_connection(address, timeout=600) as connection:
                connection.sendall(before)
                assert not before or connection.recv(12) == b"HTTP/1.1 200"
                connection.sendall(b"POST /v1/com")
                assert b"HTTP" not in b"".join(iter(lambda: connection.recv(4096), b""))
        gate.set()
        assert answer.result().content[0].text == expected(stock)


@pytest.mark.parametrize("seconds", [600, 0])
def test_draining_refuses_new_requests_and_lets_open_ones_finish_in_time(model, stock, seconds):
    with running(model) as served, ThreadPoolExecutor() as pool, held(served) as (gate, steps):
        answer = pool.submit(served.text)
        wait_until(lambda: 5 in steps)
        draining = pool.submit(served.server.drain, seconds)
        wait_until(lambda: served.server.api.is_draining)
        assert served.raw("/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            served.chat()
        if seconds:
            gate.set()
            assert answer.result() == expected(stock)
        else:
            assert answer.exception().status_code == 503
        draining.result()
