"""With default flags, how much sooner the first token comes on a chat's next turn, or after a known system prompt.

Each request is sent twice. The first time it has a `user` that is new to the server, and so can reuse nothing.
"""

import time
import uuid
from statistics import median

from common import parser, print_markdown
from server_process import serving

options = parser(__doc__, per_task=1)
options.add_argument("--turns", type=int, default=3)
arguments = options.parse_args()
RULES = " ".join(f"Orders of kind {number} ship within {number + 2} days." for number in range(40))
SYSTEM = {"role": "system", "content": f"You answer for a shop. {RULES}"}


def ask(messages: list, user: str, tokens: int = 1) -> tuple[float, dict, int]:
    start = time.perf_counter()
    answer = client.chat.completions.create(model=arguments.model, messages=messages, max_tokens=tokens, user=user)
    message = {"role": "assistant", "content": answer.choices[0].message.content}
    return 1000 * (time.perf_counter() - start), message, answer.usage.prompt_tokens


def measure(name: str, chats: list[list]) -> list[object]:
    cold = []
    warm = []
    for chat in chats:
        cold.append(ask(chat, uuid.uuid4().hex))
        warm.append(ask(chat, "known"))
    before = median(run[0] for run in cold)
    after = median(run[0] for run in warm)
    return [name, warm[0][2], round(before), round(after), before / after]


with serving(arguments.model) as (client, _):
    questions = [{"role": "user", "content": f"When does kind {number} ship?"} for number in range(arguments.turns)]
    ask([SYSTEM, {"role": "user", "content": "Hello"}], "known")
    chat = [{"role": "user", "content": f"{RULES} Which kind ships first?"}]
    chat.append(ask(chat, "known", 16)[1])
    rows = [
        measure("a repeated system prompt", [[SYSTEM, question] for question in questions]),
        measure("a chat's next turn", [[*chat, question] for question in questions]),
    ]
print_markdown(("request", "prompt", "ms alone", "ms reused", "sooner"), rows)
