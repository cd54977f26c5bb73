"""Runs a server on a thread, and gives stock `generate`'s answers to compare."""

import json
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import anthropic
import openai
import torch

from selfspec.server.lifecycle import Server
from selfspec.server.served_models import ServedModels
from selfspec.server.transport import listen, url
from tests import tiny

TOKENIZER = tiny.make_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]


def expected(model, messages=HELLO, length=24, seed=0, **arguments):
    inputs = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    torch.manual_seed(seed)
    output = model.generate(**inputs, max_new_tokens=length, **arguments)
    return TOKENIZER.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclass
class Running:
    server: Server
    client: openai.OpenAI
    log: list

    @property
    def tokenizer(self):
        return self.server.worker.models.model.tokenizer

    @property
    def root(self):
        return str(self.client.base_url.join("/"))

    def anthropic(self, **settings):
        return anthropic.Anthropic(**{"base_url": self.root, "api_key": "none", "max_retries": 0} | settings)

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "tiny", "messages": HELLO, "max_tokens": 24} | fields)

    def text(self, **fields):
        return self.chat(**fields).choices[0].message.content

    def both_ways(self, **fields):
        """The choice of a whole answer, after checking that a stream adds up to the same."""
        fields = {"max_tokens": 200} | fields
        whole, state = self.chat(**fields).choices[0], openai.lib.streaming.chat.ChatCompletionStreamState()
        with mock.patch("selfspec.server.answers.PAUSE", 0):
            for chunk in self.chat(**fields, stream=True):
                state.handle_chunk(chunk)
        (streamed,) = state.current_completion_snapshot.choices
        assert (streamed.finish_reason, calls(streamed)) == (whole.finish_reason, calls(whole))
        assert reasoning(streamed) == reasoning(whole)
        assert streamed.message.content == (whole.message.content or "")
        return whole

    def raw(self, path, data=None, content_type="application/json", headers=()):
        """The status and the JSON of a request that the client would not send."""
        headers = {"Content-Type": content_type, **dict(headers)}
        request = urllib.request.Request(str(self.client.base_url.join(path)), data, headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def steered(self, steer):
        """Each answer gets one more processor, `steer(step, scores)`. Yields each answer's prompt."""
        return self._steering(lambda number: steer)

    def saying(self, *texts):
        """The model writes each text in turn, and then the last one again, as far as a grammar lets it."""
        size = self.server.models.model.config.vocab_size

        def steer_for(number):
            wanted = torch.eye(size)[[*self.tokenizer.encode(texts[min(number, len(texts) - 1)]), tiny.EOS]] * 1000
            return lambda step, scores: scores + wanted[min(step, len(wanted) - 1)]

        return self._steering(steer_for)

    @contextmanager
    def _steering(self, steer_for):
        submit, prompts = self.server.worker.submit, []

        def steering(answer):
            steer, start = steer_for(len(prompts)), len(answer.ids)
            prompts.append(self.tokenizer.decode(answer.ids))
            answer.arguments["logits_processor"].insert(0, lambda text, scores: steer(text.shape[1] - start, scores))
            submit(answer)

        with mock.patch.object(self.server.worker, "submit", steering):
            yield prompts

    def logged(self, response):
        """The line for a response's request, which is written just after it is sent."""
        mark = response.headers["x-request-id"]
        wait_until(lambda: any(mark in line for line in self.log))
        return next(line for line in self.log if mark in line)


@contextmanager
def held(served):
    """The model waits before each answer's sixth token, until the gate opens. Yields the gate and the steps taken."""
    gate, steps = threading.Event(), []

    def hold(step, scores):
        steps.append(step)
        assert step != 5 or gate.wait(600)
        return scores

    with served.steered(hold):
        try:
            yield gate, steps
        finally:
            gate.set()


def reasoning(choice):
    return getattr(choice.message, "reasoning_content", None)


def calls(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def running(model, loras=None, max_queue=4, access=None, **settings):
    return serving(Server(ServedModels(model, "tiny", loras or {}), access, max_queue=max_queue, **settings))


@contextmanager
def serving(server):
    log = []
    server.monitor.log = log.append
    with listen("127.0.0.1", 0) as listener:
        client = openai.OpenAI(base_url=url(listener), api_key=server.api.access.api_key or "none", max_retries=0)
        (thread := threading.Thread(target=server.run, args=[listener], daemon=True)).start()
        try:
            with client:
                yield Running(server, client, log)
        finally:
            server.stop()
            thread.join()
