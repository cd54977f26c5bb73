"""What training costs, and what it buys.

run          a real run: the time and peak memory of each of its parts, and its disk.
             With --shape it is on random weights in a real model's shape, and downloads nothing
throughput   the teacher's and the head's arithmetic rate, beside the machine's matrix rate
curve        tokens a round of each of --adapters, in a greedy tree of 8, against its minutes of training
"""

import contextlib
import itertools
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
from selfspec.heads.exit import ExitHead
from selfspec.heads.learning.batches import collate, group
from selfspec.heads.learning.lending import with_attention
from selfspec.heads.learning.loss import distillation_loss
from selfspec.heads.learning.recipe import Recipe, load_recipe
from selfspec.heads.learning.student import Student
from selfspec.heads.learning.survey import choose_attention, on_offer, usual_features
from selfspec.hf.weights import head_like, read_weight
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.timing import time_generation
from selfspec.training import run as training
from selfspec.training.opening import taps_with
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import OPENINGS, TextPlanner
from selfspec.training.trainer import LONGEST_BATCH, Trainer
from selfspec.utils.machine import best_device, best_time, describe, learning_dtype, synchronize

MINUTES = (1, 2, 5, 10, 30)  # on the plot's axis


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
        patches.enter_context(watch(training, "survey", "the survey, with its texts"))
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
    model = SelfSpecModel.from_pretrained(arguments.model, adapter=False)
    tokens = arguments.tokens
    backend = runtime_of(model).backend
    parts = backend.parts
    device = model.device
    square = torch.randn(2048, 2048, dtype=learning_dtype(device), device=device)
    machine = 2 * 2048**3 / best_time(lambda: square @ square, device, 10)

    plans = TextPlanner(ChatTemplate(model.tokenizer), Recipe(), None, False, 2048).training(0, 1, 0)
    offers = on_offer(parts)
    taps = taps_with([1], offers)
    teacher = Teacher(backend.low_bit or backend, taps, {model.tokenizer.eos_token_id}, longest=2048)
    samples = []
    writing = best_time(lambda: samples.extend(teacher.write(plans, tokens, 48, torch.Generator())), device)
    borrowed = choose_attention(parts, offers, samples[:32], taps, usual_features(parts))
    samples = list(with_attention(parts, borrowed, samples, taps, 1))

    (spec,) = ExitHead.specs_to_train(Recipe(exit_layers=[1]), parts, [])
    student = Student(ExitHead(parts, spec.model_copy(update={"borrowed": borrowed})), None)
    lm_rows = read_weight(parts.lm_head, head_like(parts))[:4096]
    row_of = torch.arange(parts.vocabulary_size, device=device) % len(lm_rows)

    def learn_one_epoch() -> None:
        """It leaves out the optimiser's steps, which are few."""
        for part in group(samples, LONGEST_BATCH, random.Random(0)):
            loss = distillation_loss(student, collate(part, device), lm_rows, row_of, Recipe(), guidance=1)
            torch.autograd.grad(loss, list(student.weights.values()))

    with fast_matmuls(device):
        student.begin(samples, lambda total: total)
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
    def measure(adapter: str) -> tuple[str, float, int, float]:
        model = SelfSpecModel.from_pretrained(adapter, low_bit_draft=False, remember=False)
        tree = {"speculation": "tree", "draft_size": 8, "do_sample": False}
        cases = load_cases(model, arguments)
        stats = [time_generation(model.generate, case.ids, arguments.max_new_tokens, **tree).stats for case in cases]
        config = runtime_of(model).adapter.config
        per_round = sum(s.new_tokens for s in stats) / sum(s.rounds for s in stats)
        return config.base.name.rpartition("/")[2], config.training.minutes, config.training.tokens, per_round

    rows = sorted(map(measure, arguments.adapters))
    print_markdown(("model", "minutes", "training tokens", "tokens a round"), rows)
    if arguments.plot:
        plot(rows)


def plot(rows: list[tuple[str, float, int, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, own in itertools.groupby(rows, key=lambda row: row[0]):
        points = [(minutes, per_round) for _, minutes, _, per_round in own]
        axes.semilogx(*zip(*points, strict=True), "o-", label=name)
        for point in points:
            axes.annotate(f"{point[1]:.2f}", point, (-8, 7), textcoords="offset points")
    axes.set(xlabel="minutes of training", ylabel="tokens a round, tree of 8")
    axes.set_xticks(MINUTES, map(str, MINUTES))
    axes.margins(0.1, 0.2)
    axes.minorticks_off()
    axes.legend(frameon=False, fontsize=8)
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
