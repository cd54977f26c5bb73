"""What training costs, and what it buys.

run          a real run: the time and peak memory of each of its parts, and its disk.
             With --shape it is on random weights in a real model's shape, and downloads nothing
throughput   the teacher's and the head's arithmetic rate, beside the machine's matrix rate
curve        tokens a round of each of --adapters, in a greedy tree of 8, against its training tokens
"""

import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from common import load_cases, parser, print_markdown
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from selfspec.backends.cpu.training import fast_matmuls
from selfspec.bench.limits import peak_resident, streamed_bytes
from selfspec.bench.random_models import SHAPES, random_model
from selfspec.chat.templates import ChatTemplate
from selfspec.heads.base import HeadSpec
from selfspec.heads.exit import ExitHead
from selfspec.heads.learning.batches import collate, group
from selfspec.heads.learning.loss import distillation_loss
from selfspec.heads.learning.recipe import Recipe, load_recipe
from selfspec.heads.learning.student import Student
from selfspec.hf.weights import head_like, read_weight
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.timing import time_generation
from selfspec.training import run as training
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import OPENINGS, TextPlanner
from selfspec.training.trainer import Trainer
from selfspec.utils.machine import best_device, best_time, describe, synchronize


def word_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each word of the built-in prompts, which makes them about as long as a real tokenizer would."""
    words = Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train([str(OPENINGS)], trainers.WordLevelTrainer(vocab_size=1000, special_tokens=["?"], show_progress=False))
    template = "{% for message in messages %}A question: {{ message.content }}{% endfor %} Answer:"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def run() -> None:
    device = best_device()
    seconds = Counter()
    peaks = Counter()
    files = {}
    if arguments.gigabytes:
        torch.cuda.set_per_process_memory_fraction(arguments.gigabytes * 1e9 / torch.cuda.mem_get_info()[1])

    def watch(owner: object, name: str, part: str) -> mock._patch:
        method = getattr(owner, name)

        def watched(*inputs):
            start = time.perf_counter()
            result = method(*inputs)
            synchronize(device)
            seconds[part] += time.perf_counter() - start
            if device.type == "cuda":
                peaks[part] = max(peaks[part], torch.cuda.max_memory_allocated())
                torch.cuda.reset_peak_memory_stats()
            else:  # of the process so far
                peaks[part] = peak_resident()
            files.update({path.name.split("-")[0]: path.stat().st_size for path in output.glob("[cw]*.safetensors")})
            return result

        return mock.patch.object(owner, name, watched)

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as patches:
        output = Path(folder, "head")
        tokens = arguments.tokens
        if arguments.shape:
            (base := random_model(arguments.shape, device)).config.save_pretrained(folder)
            loaders = {"load_base": lambda *_, **__: base, "load_tokenizer": lambda *_, **__: word_tokenizer()}
            patches.enter_context(mock.patch.multiple(training, **loaders))
        patches.enter_context(watch(Trainer, "_fill_buffer", "the teacher"))
        patches.enter_context(watch(Trainer, "_learn", "the heads"))
        patches.enter_context(watch(training, "save_checkpoint", "checkpoints"))
        patches.enter_context(watch(training._TrainingRun, "finish", "scoring and saving"))
        recipe = load_recipe(arguments.recipe, tokens=tokens, buffer_tokens=arguments.buffer_tokens)
        config = training.train(
            training.TrainingJob(folder if arguments.shape else arguments.model, output, recipe)
        ).adapter.config
    rows = config.training.recipe["teacher_rows"]
    print(f"{describe(device)}: {len(config.exits)} heads, {rows} rows, {tokens:,} tokens.\n")
    parts = [(part, spent, round(tokens / spent), peaks[part] / 1e9) for part, spent in seconds.items()]
    print_markdown(("", "seconds", "tokens/s", "peak, GB"), parts)
    print(", ".join(f"{name}: {size / 1e6:.0f} MB" for name, size in files.items()))


def throughput() -> None:
    model = SelfSpecModel.from_pretrained(arguments.model)
    tokens = arguments.tokens
    samples = []
    backend = runtime_of(model).backend
    device = model.device
    student = Student(ExitHead(backend.parts, HeadSpec(layer=2, rank=96)), None)
    square = torch.randn(2048, 2048, dtype=student.head.training_dtype, device=device)
    machine = 2 * 2048**3 / best_time(lambda: square @ square, device, 10)

    plans = TextPlanner(ChatTemplate(model.tokenizer), Recipe(), None, False, 2048).training(0, 1, 0)
    teacher = Teacher(backend, [2], {model.tokenizer.eos_token_id}, longest=2048)
    writing = best_time(lambda: samples.extend(teacher.write(plans, tokens, 48, torch.Generator())), device)

    lm_rows = read_weight(backend.parts.lm_head, head_like(backend.parts))[:4096]
    row_of = torch.arange(backend.parts.vocabulary_size, device=device) % len(lm_rows)

    def learn_one_epoch() -> None:
        for part in group(samples, 1024 if lm_rows.is_cpu else 2048, random.Random(0)):
            loss = distillation_loss(student, collate(part, device), lm_rows, row_of, Recipe(), guidance=1)
            student.step(list(torch.autograd.grad(loss, list(student.weights.values()))), 1e-3)

    student.begin(samples, lambda total: total)
    with fast_matmuls(device):
        learning = best_time(learn_one_epoch, device)
    with FlopCounterMode(display=False) as counter:
        learn_one_epoch()
    with torch.device("meta"):
        in_16_bits = AutoModelForCausalLM.from_config(model.config).bfloat16()
    # Two operations for each 16-bit weight. The prefill is timed, but not counted as work.
    work = [
        ("teacher", tokens * streamed_bytes(in_16_bits), writing),
        ("head, one epoch", counter.get_total_flops(), learning),
    ]
    print(f"Matrix rate in {square.dtype}: {machine / 1e9:.0f} GFLOP/s\n")
    rows = [(name, round(tokens / t), round(flops / t / 1e9), f"{flops / t / machine:.0%}") for name, flops, t in work]
    print_markdown(("", "tokens/s", "GFLOP/s", "of the matrix rate"), rows)


def curve() -> None:
    def measure(adapter: str) -> tuple[int, float, float]:
        model = SelfSpecModel.from_pretrained(adapter, low_bit_draft=False, remember=False)
        tree = {"speculation": "tree", "draft_size": 8, "do_sample": False}
        cases = load_cases(model, arguments)
        stats = [time_generation(model.generate, case.ids, arguments.max_new_tokens, **tree).stats for case in cases]
        training = runtime_of(model).adapter.config.training
        return training.tokens, training.minutes, sum(s.new_tokens for s in stats) / sum(s.rounds for s in stats)

    rows = sorted(map(measure, arguments.adapters))
    print_markdown(("training tokens", "minutes", "tokens a round"), rows)
    if arguments.plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.2), dpi=130, layout="constrained")
        axes = figure.subplots()
        axes.semilogx([row[0] for row in rows], [row[2] for row in rows], "o-", color="#2563eb")
        for tokens, _, per_round in rows:
            axes.annotate(f"{per_round:.2f}", (tokens, per_round), (-8, 7), textcoords="offset points")
        axes.set(xlabel="training tokens", ylabel="tokens a round, tree of 8")
        axes.margins(0.1)
        axes.tick_params(which="minor", labelbottom=False)  # they would overlap
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(arguments.plot)


MEASURES = {"run": run, "throughput": throughput, "curve": curve}
options = parser(__doc__, per_task=4)
options.add_argument("measure", choices=MEASURES)
options.add_argument("--tokens", type=int, default=12288, help="to train on")
options.add_argument("--buffer-tokens", type=int, help="for run")
options.add_argument("--recipe", type=Path, help="for run")
options.add_argument("--shape", choices=SHAPES, help="for run, in the place of --model")
options.add_argument("--gigabytes", type=float, help="for run: lets it use only so much of the GPU")
options.add_argument("--adapters", nargs="+", default=[], help="for curve")
options.add_argument("--plot", help="for curve: a file to draw it in")
arguments = options.parse_args()
MEASURES[arguments.measure]()
