"""How fast `selfspec serve` is, in five parts.

whole   one client's whole requests, beside llama-server and another checkout if they are given
four    the same for four clients at once
one     one client, against `generate` in this process
beside  a short request alone, and beside a long answer
crowd   sixteen clients with mixed requests and hang-ups: whether each answer is the one given alone, and the memory

A time covers the whole request, its prompt included. Rivals take turns. But for `crowd`, nothing is remembered from
one request to the next, so no figure gains from a repeat.
"""

import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from common import parser, print_markdown
from openai import OpenAI
from server_process import llama_serving, serving

from selfspec.bench.prompts import open_source, sample_tasks
from selfspec.chat.templates import ChatTemplate
from selfspec.model import SelfSpecModel

PARTS = ("whole", "four", "one", "beside", "crowd")
SETTLE = 0.05  # seconds; another process's threads spin for a moment after their last work
SHORT = [{"role": "user", "content": "Name three colours of the rainbow."}]

options = parser(__doc__, per_task=2)
options.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
options.add_argument("--turns", type=int, default=3, help="times that each measurement is made")
options.add_argument("--llama-server", nargs=2, metavar=("PROGRAM", "GGUF"))
options.add_argument("--checkout", help="the folder of another checkout of selfspec")
options.add_argument("--quantize", choices=["8bit", "4bit"])
options.add_argument("--json", type=Path, help="also writes the rows of `whole` and `four` here, for plots.py")
options.add_argument("--requests", type=int, default=500, help="of the crowd")
arguments = options.parse_args()
tasks = sample_tasks(open_source(arguments.prompts, None, None, None), arguments.per_task)
chats = [list(prompt.messages) for task in arguments.tasks or tasks for prompt in tasks[task]]
loading = ("--quantize", arguments.quantize) if arguments.quantize else ()
report = {"model": arguments.model, "quantize": arguments.quantize}


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_token: float  # seconds, as is the next
    whole: float


def stream(client: OpenAI, chat: list, **fields: Any) -> Any:
    fields = {"max_tokens": arguments.max_new_tokens, "temperature": 0} | fields
    usage = {"include_usage": True}
    return client.chat.completions.create(
        model=arguments.model, messages=chat, stream=True, stream_options=usage, **fields
    )


def ask(client: OpenAI, chat: list, **fields: Any) -> Answer:
    start = time.perf_counter()
    text = ""
    first = None
    for chunk in stream(client, chat, **fields):
        deltas = [choice.delta for choice in chunk.choices]
        text += "".join(delta.content or "" for delta in deltas)
        reasons = any(getattr(delta, "reasoning_content", None) for delta in deltas)
        if (text or reasons) and first is None:
            first = time.perf_counter()
    end = time.perf_counter()
    usage = chunk.usage
    return Answer(text, usage.prompt_tokens, usage.completion_tokens, (first or end) - start, end - start)


@contextmanager
def beside_rivals(ours: OpenAI, slots: int) -> Iterator[dict[str, OpenAI]]:
    with ExitStack() as stack:
        servers = {"selfspec": ours}
        if arguments.llama_server:
            servers["llama-server"] = stack.enter_context(llama_serving(*arguments.llama_server, slots))[0]
        if checkout := arguments.checkout:
            other = serving(arguments.model, "--no-remember", *loading, checkout=checkout)
            servers[checkout] = stack.enter_context(other)[0]
        yield servers


def show(part: str, rows: list[dict[str, Any]]) -> None:
    report[part] = rows
    print_markdown(list(rows[0]), [row.values() for row in rows])


def whole(ours: OpenAI) -> None:
    """Rates are tokens a second. That of whole requests counts the answers' tokens, and the prompts' time too."""
    with beside_rivals(ours, slots=1) as servers:
        answers = {name: [] for name in servers}
        for chat in chats * arguments.turns:
            for name, client in servers.items():
                time.sleep(SETTLE)
                answers[name].append(ask(client, chat))
    rows = []
    for name, own in answers.items():
        _, *columns = zip(*own, strict=True)
        read, written, waited, seconds = map(sum, columns)
        row = {"server": name, "prompt": read / len(own), "answer": written / len(own), "seconds": seconds / len(own)}
        rates = {"prefill": read / waited, "decoding": (written - len(own)) / (seconds - waited)}
        rows.append(row | rates | {"whole": written / seconds})
    show("whole", [row | {"selfspec over it": rows[0]["whole"] / row["whole"]} for row in rows])


def four(ours: OpenAI) -> None:
    """Each client asks again as soon as it has its answer, until all have had equally many."""
    asked = [chats[index % len(chats)] for index in range(len(chats) + -len(chats) % 4)]
    with beside_rivals(ours, slots=4) as servers, ThreadPoolExecutor(4) as pool:
        speeds = {name: [] for name in servers}
        waits = {name: [] for name in servers}
        for _ in range(arguments.turns):
            for name, client in servers.items():
                start = time.perf_counter()
                answers = list(pool.map(partial(ask, client), asked))
                speeds[name].append(sum(answer.tokens for answer in answers) / (time.perf_counter() - start))
                waits[name].append(max(answer.first_token for answer in answers))
    rows = []
    for name in servers:
        ratios = [own / other for own, other in zip(speeds["selfspec"], speeds[name], strict=True)]
        row = {"server": name, "four clients": median(speeds[name]), "selfspec over it": median(ratios)}
        rows.append(row | {"least": min(ratios), "most": max(ratios), "latest first token, s": median(waits[name])})
    show("four", rows)


def one(client: OpenAI) -> None:
    def in_process(chat: list) -> str:
        ids = torch.tensor([ChatTemplate(model.tokenizer).render(chat).tokens()], device=model.device)
        limits = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **limits)
        return model.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    def at_once(chat: list) -> str:
        fields = {"model": arguments.model, "max_tokens": arguments.max_new_tokens, "temperature": 0}
        return client.chat.completions.create(messages=chat, **fields).choices[0].message.content

    model = SelfSpecModel.from_pretrained(arguments.model, quantize=arguments.quantize, remember=False)
    ways = {"`generate`": in_process, "HTTP": at_once, "HTTP, streamed": lambda chat: ask(client, chat).text}
    times = {name: [0.0] * arguments.turns for name in ways}
    same = True
    for way in ways.values():
        way(SHORT)
    for turn in range(arguments.turns):
        for chat in chats:
            texts = set()
            for name, way in ways.items():
                time.sleep(SETTLE)
                start = time.perf_counter()
                texts.add(way(chat))
                times[name][turn] += time.perf_counter() - start
            if len(texts) > 1:
                same = False
    rows = []
    for name, own in times.items():
        ratios = [plain / seconds for plain, seconds in zip(times["`generate`"], own, strict=True)]
        rows.append([name, median(own), median(ratios), min(ratios), max(ratios), "yes" if same else "no"])
    print_markdown(("one client", "seconds", "speed over `generate`", "least", "most", "same text"), rows)


def beside(client: OpenAI) -> None:
    pairs = []
    for _ in range(arguments.turns):
        time.sleep(0.2)  # for the last long answer to be given up
        alone = ask(client, SHORT, max_tokens=18)
        with stream(client, chats[0], max_tokens=300, extra_body={"ignore_eos": True}) as long:
            next(chunk for chunk in long if chunk.choices[0].delta.content)
            pairs.append((alone.whole, ask(client, SHORT, max_tokens=18).whole))
    ratios = [later / first for first, later in pairs]
    row = [alone.tokens, *(round(1000 * median(times)) for times in zip(*pairs, strict=True)), median(ratios)]
    print_markdown(("tokens", "ms alone", "ms beside a long answer", "ratio", "most"), [[*row, max(ratios)]])


def crowd() -> None:
    def send(kind: int | None) -> bool | None:
        """Returns whether the answer is right. With no `kind`, it hangs up."""
        if kind is None:
            with stream(client, rng.choice(chats), max_tokens=200):
                time.sleep(rng.random())
            return None
        return ask(client, **kinds[kind]).text == alone[kind]

    rng = random.Random(0)
    extras = [{}, {"temperature": 0.8}, {"temperature": 1, "top_p": 0.9}, {"frequency_penalty": 1}, {"stop": [" a"]}]
    extras.append({"response_format": {"type": "json_object"}})
    kinds = [
        {"chat": rng.choice([SHORT, *chats]), "max_tokens": rng.randint(2, 12), "seed": seed, "user": str(seed % 3)}
        | extras[seed % len(extras)]
        for seed in range(30)
    ]
    rows = []
    with serving(arguments.model, *loading) as (client, server), ThreadPoolExecutor(16) as pool:
        alone = [ask(client, **kind).text for kind in kinds]
        for wave in range(1, 6):
            wanted = [None if rng.random() < 0.1 else rng.randrange(30) for _ in range(arguments.requests // 5)]
            futures = [pool.submit(send, kind) for kind in wanted]
            peak = 0
            while not all(future.done() for future in futures):
                peak = max(peak, server.memory_info().rss)
                time.sleep(0.2)
            results = [future.result() for future in futures]
            rows.append([wave * len(wanted), *map(results.count, (True, False, None)), peak >> 20])
    print_markdown(("requests", "as alone", "different", "hung up", "peak MiB"), rows)


timed = [part for part in (whole, four, one, beside) if part.__name__ in arguments.parts]
if timed:
    with serving(arguments.model, "--no-remember", *loading) as (started, _):
        for part in timed:
            part(started)
if "crowd" in arguments.parts:
    crowd()
if arguments.json:
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")
