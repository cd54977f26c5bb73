"""Runs a server on a thread, and gives stock `generate`'s answers to compare."""

import json
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import openai
import torch

from selfspec.server.app import Server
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

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "tiny", "messages": HELLO, "max_tokens": 24} | fields)

    def text(self, **fields):
        return self.chat(**fields).choices[0].message.content

    def both_ways(self, **fields):
        """The choice of a whole answer, after checking that a stream adds up to the same."""
        fields = {"max_tokens": 200} | fields
        whole, state = self.chat(**fields).choices[0], openai.lib.streaming.chat.ChatCompletionStreamState()
        with mock.patch("selfspec.server.jobs.PAUSE", 0):
            for chunk in self.chat(**fields, stream=True):
                state.handle_chunk(chunk)
        (streamed,) = state.current_completion_snapshot.choices
        assert (streamed.finish_reason, calls(streamed)) == (whole.finish_reason, calls(whole))
        assert reasoning(streamed) == reasoning(whole)
        assert streamed.message.content == (whole.message.content or "")
        return whole

    def raw(self, path, data=None, content_type="application/json"):
        """The status and the JSON of a request that the client would not send."""
        request = urllib.request.Request(str(self.client.base_url.join(path)), data, {"Content-Type": content_type})
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    @contextmanager
    def steered(self, steer):
        """Each job gets one more processor, `steer(step, scores)`. Yields each job's prompt."""
        worker, prompts = self.server.worker, []
        submit = worker.submit

        def steering(job):
            prompts.append(self.tokenizer.decode(job.ids))
            start = len(job.ids)
            job.arguments["logits_processor"].insert(0, lambda text, scores: steer(text.shape[1] - start, scores))
            submit(job)

        with mock.patch.object(worker, "submit", steering):
            yield prompts

    def saying(self, text):
        """The model writes `text`, a byte to a token, as far as a grammar lets it."""
        script = [*self.tokenizer.encode(text), tiny.EOS]
        wanted = torch.eye(self.server.worker.models.model.config.vocab_size)[script] * 1000
        return self.steered(lambda step, scores: scores + wanted[min(step, len(script) - 1)])


def reasoning(choice):
    return getattr(choice.message, "reasoning_content", None)


def calls(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def running(model, loras=None, max_queue=4, **settings):
    return serving(Server(ServedModels(model, "tiny", loras or {}), max_queue=max_queue, **settings))


@contextmanager
def serving(server):
    log = []
    server.worker.log = log.append
    with listen("127.0.0.1", 0) as listener:
        client = openai.OpenAI(base_url=url(listener), api_key=server.api.key or "none", max_retries=0)
        (thread := threading.Thread(target=server.run, args=[listener], daemon=True)).start()
        try:
            with client:
                yield Running(server, client, log)
        finally:
            server.stop()
            thread.join()
