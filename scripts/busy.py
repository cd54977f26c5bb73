"""The speed beside one busy process, over the speed on an idle machine. The two take turns, a prompt at a time."""

import subprocess
import sys
from collections import defaultdict

from common import load_cases, parser, print_markdown

from selfspec import SelfSpecModel
from selfspec.timing import Stopwatch

arguments = parser(__doc__, per_task=1).parse_args()
model = SelfSpecModel.from_pretrained(arguments.model, remember=False)
runs = defaultdict(list)


def run(ids, is_busy):
    for method in ("off", "auto"):
        watch, call = Stopwatch(), {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
        output = model.generate(ids, speculation=method, streamer=watch, **call)
        runs[method, is_busy].append(watch.result(output[0, ids.numel() :].tolist()))


def pace(timings):
    return sum(timed.decoded for timed in timings) / sum(timed.decoding_seconds for timed in timings)


for case in load_cases(model, arguments):
    run(case.ids, is_busy=False)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            run(case.ids, is_busy=True)
        finally:
            other.kill()
paces = [(method, pace(runs[method, False]), pace(runs[method, True])) for method in ("off", "auto")]
print_markdown(("tokens/s", "idle", "busy", "ratio"), [(*row, row[2] / row[1]) for row in paces])
