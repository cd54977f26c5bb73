"""Time and memory by the length of the prompt."""

from pathlib import Path
from statistics import median

import torch
from common import parser, print_markdown

from selfspec import SelfSpecModel
from selfspec.benchmarking.limits import peak_memory
from selfspec.benchmarking.results import pace
from selfspec.chat import encode_chat
from selfspec.timing import time_generation

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--lengths", type=int, nargs="+", default=[800, 4000, 8000])
    arguments = options.parse_args()
    model, new = SelfSpecModel.from_pretrained(arguments.model, remember=False), arguments.max_new_tokens
    root = Path(__file__).parents[1]
    document = "\n".join(path.read_text() for path in [root / "LICENSE", *sorted(root.glob("selfspec/training/*.py"))])

    def measure(length: int) -> list[object]:
        text = model.tokenizer.decode(model.tokenizer.encode(document, verbose=False)[: length - 42])
        turn = [{"role": "user", "content": f"{text}\n\nDescribe this text for a newcomer."}]
        ids = encode_chat(model.tokenizer, turn)
        prompt, greedy = torch.tensor([ids], device=model.device), {"min_new_tokens": new, "do_sample": False}
        turns = ["off", "auto"] * max(3, 4000 // length)
        runs = [time_generation(model.generate, prompt, new, speculation=name, **greedy) for name in turns]
        first, speeds = median(run.first_token_seconds for run in runs), [round(pace(runs[n::2])) for n in (0, 1)]
        return [len(ids), first, *speeds, peak_memory(arguments.model, ids, 8, stock=False) / 1e9]

    header = ("prompt tokens", "first token, s", "`off`, tokens/s", "`auto`, tokens/s", "peak memory, GB")
    print_markdown(header, map(measure, arguments.lengths))
