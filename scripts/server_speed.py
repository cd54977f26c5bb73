"""`selfspec serve` against `generate` in this process, in turns; then a hang-up, and memory under sixteen clients.

Neither side remembers, so no figure gains from a repeat. A time covers the whole request, its prompt included.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import psutil
import torch
from common import parser, print_markdown
from openai import OpenAI
from server_process import serving

from selfspec.bench.prompts import open_source, sample_tasks
from selfspec.data.chat import encode_chat
from selfspec.model import SelfSpecModel

CLIENTS = 16

options = parser(__doc__, per_task=4)
options.add_argument("--turns", type=int, default=5, help="times that each way answers each prompt")
options.add_argument("--waves", type=int, default=4, help="times that all the clients ask at once")
arguments = options.parse_args()
model = SelfSpecModel.from_pretrained(arguments.model, remember=False)
tasks = sample_tasks(open_source(arguments.prompts, None, None, None), arguments.per_task)
chats = [list(prompt.messages) for task in arguments.tasks or tasks for prompt in tasks[task]]


def in_process(chat: list) -> str:
    ids = torch.tensor([encode_chat(model.tokenizer, chat)], device=model.device)
    limits = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **limits)
    return model.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def over_http(client: OpenAI, stream: bool, chat: list) -> str:
    answer = client.chat.completions.create(
        model=arguments.model, messages=chat, max_tokens=arguments.max_new_tokens, temperature=0, stream=stream
    )
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def compare(client: OpenAI, answers: list[str]) -> Iterator[list[object]]:
    ways = {"`generate`": in_process}
    ways |= {"HTTP": partial(over_http, client, False), "HTTP, streamed": partial(over_http, client, True)}
    times, same = {name: [0.0] * arguments.turns for name in ways}, dict.fromkeys(ways, True)
    for turn in range(arguments.turns):
        for chat, answer in zip(chats, answers, strict=True):
            for name, way in ways.items():
                time.sleep(0.05)  # the other process's threads spin for a moment after their last work
                start = time.perf_counter()
                same[name] &= way(chat) == answer
                times[name][turn] += time.perf_counter() - start
    for name, own in times.items():
        ratios = [plain / seconds for plain, seconds in zip(times["`generate`"], own, strict=True)]
        yield [name, median(own), median(ratios), min(ratios), max(ratios), "yes" if same[name] else "no"]


def hang_up(client: OpenAI) -> list[object]:
    """How long the shortest request takes on an idle server, and right after a client has left a long answer."""

    def shortest() -> float:
        start = time.perf_counter()
        client.chat.completions.create(model=arguments.model, messages=chats[0], max_tokens=1)
        return 1000 * (time.perf_counter() - start)

    idle, after = [], []
    for _ in range(arguments.turns):
        idle.append(shortest())
        with client.chat.completions.create(model=arguments.model, messages=chats[0], stream=True) as answer:
            next(chunk for chunk in answer if chunk.choices[0].delta.content)
        after.append(shortest())
    return [round(median(idle)), round(median(after))]


def crowd(client: OpenAI, server: psutil.Process, answers: list[str]) -> Iterator[list[object]]:
    yield ["before", server.memory_info().rss >> 20, "", ""]
    asked = [index % len(chats) for index in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        for wave in range(arguments.waves):
            start, peak = time.perf_counter(), 0
            futures = [pool.submit(over_http, client, bool(n % 2), chats[index]) for n, index in enumerate(asked)]
            while not all(future.done() for future in futures):
                peak = max(peak, server.memory_info().rss)
                time.sleep(0.05)
            right = sum(future.result() == answers[index] for future, index in zip(futures, asked, strict=True))
            yield [wave + 1, peak >> 20, time.perf_counter() - start, f"{right} of {CLIENTS}"]


with serving(arguments.model, "--no-remember") as (client, server):
    answers = list(map(in_process, chats))
    for chat in chats:  # so that both planners have had the same practice
        over_http(client, False, chat)
    print_markdown(("way", "seconds", "speed over `generate`", "least", "most", "same text"), compare(client, answers))
    print_markdown(("ms when idle", "ms after a hang-up"), [hang_up(client)])
    print_markdown(("wave", "peak MiB", "seconds", "right answers"), crowd(client, server, answers))
