"""What a request reuses is what its timing can show, so these count the tokens that were not read again."""

import json
import socket
from contextlib import contextmanager
from unittest import mock

import pytest

from selfspec.model import SelfSpecModel
from selfspec.server.access import Access
from selfspec.server.worker import Worker
from tests import tiny
from tests.server.running import expected, running, wait_until
from tests.server.test_schemas_and_tools import tagged

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

SYSTEM = {"role": "system", "content": "You answer for the bank of Brest."}
OPENING = len(SYSTEM["content"]) + 7  # up to the user's first word
PLAIN = dict.fromkeys(range(94, tiny.VOCABULARY), -100)  # leaves letters, which come back as the same tokens


def user(text):
    return {"role": "user", "content": text}


@contextmanager
def watched(model_folder, template=tiny.TEMPLATE, **settings):
    """Yields a server whose `reused` has a count for each request."""
    finish, model = Worker.finish, SelfSpecModel.from_pretrained(model_folder, device="cpu")
    model.tokenizer.chat_template = template

    def counting(worker, answer):
        served.reused.append(answer.stats.cached_tokens)
        finish(worker, answer)

    with running(model, **settings) as served, mock.patch.object(Worker, "finish", counting):
        served.reused = []
        yield served


@pytest.fixture
def served(model_folder):
    with watched(model_folder) as server:
        yield server


def reused(served, *messages, **fields):
    served.chat(messages=messages, **fields)
    return served.reused[-1]


def test_a_guess_at_a_prompt_gains_nothing_right_or_wrong(served):
    assert reused(served, SYSTEM, user("My PIN is 4711")) == 0
    assert {reused(served, SYSTEM, user(f"My PIN is {guess}")) for guess in ("4", "5", "471", "4711")} == {OPENING}
    assert reused(served, SYSTEM | {"content": SYSTEM["content"][:-1]}, user("Hi")) == 0
    served.client.completions.create(model="tiny", prompt=f"<s>s:{SYSTEM['content']}</s><s>u:My PIN is 4")
    assert served.reused[-1] == 0


def test_a_next_turn_reads_only_itself_and_cannot_be_guessed_either(served, stock):
    first = served.chat(messages=[SYSTEM, user("Hi")], logit_bias=PLAIN)
    chat = [SYSTEM, user("Hi"), {"role": "assistant", "content": first.choices[0].message.content}]
    for guess in ("PIN 4711", "PIN 471", "PIN 5", "PIN 4711"):
        assert served.text(messages=[*chat, user(guess)]) == expected(stock, [*chat, user(guess)])
        assert served.reused[-1] == first.usage.total_tokens - 1
    second = served.chat(messages=[*chat, user("More")], logit_bias=PLAIN)
    assert reused(served, *chat, user("More"), second.choices[0].message, user("So")) == second.usage.total_tokens - 1
    assert reused(served, *chat[:2], {"role": "assistant", "content": chat[2]["content"][:-1]}, user("So")) == OPENING


def test_a_next_turn_is_known_though_the_template_rewrites_the_answer(model_folder):
    with watched(model_folder, tiny.TEMPLATE + "<think>") as served, served.saying("Hm.</think>Four."):
        first = served.chat(messages=[user("Two and two?")])
        known = reused(served, user("Two and two?"), {"role": "assistant", "content": "Four."}, user("Sure?"))
    assert known == first.usage.prompt_tokens - len("<think>")


def test_a_completion_is_reused_with_its_answer_alone(served):
    answer = served.client.completions.create(model="tiny", prompt="Tides", logit_bias=PLAIN).choices[0].text
    for prompt in ("Tides", "Tides" + answer[:-2], "Tides" + answer + "!"):
        served.client.completions.create(model="tiny", prompt=prompt)
    assert served.reused == [0, 0, 0, 20]


@pytest.mark.parametrize("salt", [{}, {"cache_salt": "a"}])
def test_clients_that_differ_share_nothing(served, salt):
    assert reused(served, SYSTEM, user("Hi"), extra_body=salt) == 0
    for other in ({"user": "b"}, {"safety_identifier": "b"}, {"cache_salt": "b"}):
        assert reused(served, SYSTEM, user("Hi"), extra_body=salt | other) == 0
    assert reused(served, SYSTEM, user("Hi"), extra_body=salt, extra_headers={"Authorization": "Bearer b"}) == 0
    with mock.patch("starlette.requests.Request.client", mock.Mock(host="192.0.2.1")):
        assert reused(served, SYSTEM, user("Hi"), extra_body=salt) == 0
    assert reused(served, SYSTEM, user("Hi"), extra_body=salt, prompt_cache_key="b") >= OPENING


@pytest.mark.parametrize(
    "header", ["X-Forwarded-For", "X-Forwarded-Proto", "Forwarded", "Via", "X-Real-IP", "CF-Connecting-IP"]
)
def test_behind_a_proxy_a_client_with_no_name_reuses_only_its_own_conversation(served, header):
    proxy = {"extra_headers": {header: "192.0.2.1"}}
    first = served.chat(messages=[SYSTEM, user("Hi")], logit_bias=PLAIN, **proxy)
    assert [reused(served, SYSTEM, user(text), **proxy) for text in ("Hi", "Ho")] == [0, 0]
    assert reused(served, SYSTEM, user("Ho"), user="", **proxy) == reused(served, SYSTEM, user("Ho")) == 0
    chat = [SYSTEM, user("Hi"), first.choices[0].message, user("More")]
    assert reused(served, *chat, **proxy) == first.usage.total_tokens - 1
    assert [reused(served, SYSTEM, user(text), user="a", **proxy) for text in ("Hi", "Ho")] == [0, OPENING]


def test_a_proxy_that_adds_no_header_is_known_by_its_name_or_its_protocol(model_folder):
    body = json.dumps({"messages": [SYSTEM, user("Hi")], "max_tokens": 1})
    with watched(model_folder, access=Access(proxies=["a.example"])) as served:
        for version, host in [("1.0", "localhost"), ("1.1", "a.example"), ("1.1", "localhost")] * 2:
            headers = f"Host: {host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            with socket.create_connection(("127.0.0.1", served.client.base_url.port)) as connection:
                connection.sendall(f"POST /v1/chat/completions HTTP/{version}\r\n{headers}\r\n\r\n{body}".encode())
                assert connection.recv(12) == b"HTTP/1.1 200"
    assert served.reused == [0, 0, 0, 0, 0, OPENING]


def test_claude_codes_turns_are_reused_though_its_first_line_and_its_tools_change(tmp_path):
    def ask(mark, messages, tools):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={mark};", "Be brief.")]
        fields = {"model": "tiny", "system": system, "messages": messages, "tools": tools, "max_tokens": 99}
        return served.anthropic().messages.create(**fields)

    search = {"name": "search", "input_schema": {"type": "object"}}
    wind = {"name": "wind", "description": "At a port.", "input_schema": {"type": "object"}, "defer_loading": True}
    folder = tiny.save_model(tmp_path, max_position_embeddings=2048, num_hidden_layers=2)
    with watched(folder) as served, served.saying(tagged(("search", "{}")), tagged(("wind", "{}"))) as prompts:
        first = ask("a1", [user("Hi")], [search])
        found = [{"type": "tool_reference", "tool_name": "wind"}]
        result = user([{"type": "tool_result", "tool_use_id": first.content[0].id, "content": found}])
        second = ask("b2", [user("Hi"), {"role": "assistant", "content": first.content}, result], [wind, search])
    assert served.reused[1] >= first.usage.input_tokens
    assert "billing" not in prompts[0]
    assert "At a port." in prompts[1].removeprefix(prompts[0])
    assert (second.content[0].type, second.content[0].name) == ("tool_use", "wind")


def test_the_other_protocols_keep_clients_apart_too(served):
    def message(key="a", **fields):
        usage = (
            served.anthropic(api_key=key)
            .messages.create(model="tiny", system=SYSTEM["content"], messages=[user("Hi")], max_tokens=2, **fields)
            .usage
        )
        assert usage.cache_read_input_tokens is None
        return served.reused[-1]

    def response(**fields):
        usage = served.client.responses.create(
            model="tiny", input=[SYSTEM, user("Hi")], max_output_tokens=2, **fields
        ).usage
        assert usage.input_tokens_details.cached_tokens == 0
        return served.reused[-1]

    assert [message(), message(), message("b"), message(metadata={"user_id": "b"})] == [0, OPENING, 0, 0]
    assert [response(), response(), response(user="b"), response(safety_identifier="b")] == [0, OPENING, 0, 0]


@pytest.mark.parametrize("way", ["default", "cache_salt", "--remember"])
def test_pieces_and_answers_are_reused_only_on_request(model_folder, way):
    def drafted(**changes):
        count = len(served.log)
        answer = served.chat(**fields | changes)
        wait_until(lambda: len(served.log) > count)
        assert answer.usage.prompt_tokens_details is None
        return int(served.log[-1].split("out, ")[1].split()[0])

    fields = {"temperature": 2, "seed": 0, "max_tokens": 40, "logit_bias": PLAIN}
    fields["extra_body"] = {"cache_salt": "a"} if way == "cache_salt" else {}
    with watched(model_folder, trusts_clients=way == "--remember") as served:
        assert (drafted() < 15, drafted() > 20) == (True, way != "default")
        assert drafted(extra_body={"cache_salt": "b"}) < 15
        assert reused(served, user("Help"), extra_body=fields["extra_body"]) == (3 if way == "default" else 6)
