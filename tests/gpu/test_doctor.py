import logging
import os
import re
from unittest import mock

import pytest
import torch

from selfspec.bench import checks, doctor
from selfspec.decoding.cache import KVCache
from tests.gpu.pretending import pretend


@pytest.fixture(autouse=True)
def small_probe():
    with mock.patch("selfspec.bench.limits.PROBE_SHAPE", (256, 256)):
        yield


@pytest.mark.slow
def test_a_sound_machine_passes_and_the_report_names_no_path(cli, adapter_folder, device):
    status, report, _ = cli("doctor", "--shape", "tiny", "--device", device, "--model", adapter_folder)
    assert status == 0 and report.endswith("Every check passed.\n"), report
    assert report.count(" ok: ") == 12
    assert len(re.findall(r"[1-9]\d* of \d+ drafted", report)) >= 9  # so drafts were really accepted
    assert "a head" in report.partition("Checks")[0] and "plain steps" in report.partition("a round costs")[2]
    assert re.search(r"16 requests at once +[\d,]+ tokens a second.*stock's batch", report)
    assert "/" not in report


def test_a_planted_fault_fails_its_check_and_the_command(cli):
    def some_checks(*arguments):
        return [check for check in checks.list_checks(*arguments) if check.name.startswith(("plain", "eager"))]

    def faulty(*arguments, compare=checks._compare_tokens):
        """After the load, whose own check would find the fault first."""
        with mock.patch.object(KVCache, "keep"):  # the accepted path stays where it was drafted
            return compare(*arguments)

    with (
        mock.patch.object(checks, "_compare_tokens", faulty),
        mock.patch.multiple(doctor, list_checks=some_checks, report_speed=mock.DEFAULT),
    ):
        status, report, _ = cli("doctor", "--device", "cpu")
    assert status == 1 and report.endswith("Failures: 1.\n")
    assert re.search("plain steps +ok", report)
    assert re.search("stock modules +FAILED: WrongResult: the tokens differ", report)


@pytest.mark.parametrize(
    ("fault", "options", "failures"),
    [("hooks", [], 2), ("hooks", ["--no-compile"], 0), ("a replay that differs", [], 2)],
)
def test_a_cuda_model_without_graphs_fails_the_command(cli, model_folder, fault, options, failures):
    def first_check(*arguments):
        return [next(checks.list_checks(*arguments))]

    planted = {
        "hooks": mock.patch("selfspec.backends.cuda.graphs.is_hooked", return_value=True),
        "a replay that differs": mock.patch("selfspec.backends.cuda.graphs._agree", return_value=False),
    }
    with (
        pretend(torch.nn.Identity()),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # the pretence covers one thread
        mock.patch("transformers.modeling_utils.caching_allocator_warmup"),
        planted[fault],
        mock.patch("selfspec.runtime.tuning.GPU_TRIAL", (20, 8)),
        mock.patch("selfspec.runtime.tuning.SLOW_PASS", 0),
        mock.patch.multiple(doctor, list_checks=first_check, report_speed=mock.DEFAULT),
    ):
        status, report, _ = cli("doctor", "--device", "cuda:0", "--model", model_folder, *options)
    assert status == bool(failures) and report.count("FAILED: NoGraphs") == failures, report


def test_notices_and_errors_lose_their_paths_and_tokens(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/data/a private folder/cache")
    lines = []
    report = doctor.Report(lines.append, ["unreleased-model"])
    with report.taking_notices(), report.attempt("loading"):
        logging.getLogger("selfspec.model").warning("It is cached in /data/a private folder/cache.")
        raise OSError(r"unreleased-model is not in C:\Users\me or at https://me:secret@hub.example for hf_abc123")
    assert [" ".join(line.split()) for line in lines] == [
        "notice It is cached in [hidden]",
        "loading FAILED: OSError: [hidden] is not in [hidden] or at [hidden] for [hidden]",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--shape", "huge"], "Choose from"), (["--quantize", "4bit"], "Add --model")]
)
def test_an_option_that_it_cannot_use_is_refused(cli, arguments, message):
    status, report, error = cli("doctor", *arguments)
    assert status == 1 and message in error and not report
