"""Starts a server on a free port of this machine, for the scripts that measure it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil
import torch
from openai import APIError, DefaultHttpxClient, OpenAI

Server = tuple[OpenAI, psutil.Process]
HELLO = [{"role": "user", "content": "Hello"}]


def serving(model: str, *flags: str, checkout: str | None = None) -> AbstractContextManager[Server]:
    """Runs `selfspec serve`, from this checkout or another."""
    command = [sys.executable, "-m", "selfspec", "serve", "--model", model, *flags]
    return _warmed_up(command, checkout and os.path.realpath(checkout))


def llama_serving(program: str, gguf: str, slots: int) -> AbstractContextManager[Server]:
    """Runs llama.cpp's server, on as many threads as selfspec takes. It reuses no prompt."""
    sizes = ["--parallel", slots, "--ctx-size", 2048 * slots, "--threads", torch.get_num_threads()]
    return _warmed_up([program, "--model", gguf, *sizes, "--no-cache-prompt", "--cache-ram", "0"])


@contextmanager
def running(command: list[object], checkout: str | None = None, advice: str = "") -> Iterator[Server]:
    """Yields once the server is ready. If it stops before that, the script exits with its log and the `advice`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = DefaultHttpxClient(trust_env=False)
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0, http_client=direct)
    command = [*command, "--host", "127.0.0.1", "--port", port]
    variables = dict(os.environ)
    if checkout:
        variables["PYTHONPATH"] = checkout
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=checkout, env=variables) as server,
    ):
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()[-2000:]}\nThe server did not start. {advice}")
                time.sleep(0.2)
            yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


@contextmanager
def _warmed_up(command: list[object], checkout: str | None = None) -> Iterator[Server]:
    """The first answer is slower than the others, so it must not be timed."""
    with running(command, checkout) as (client, process):
        model = client.models.list().data[0].id
        client.chat.completions.create(model=model, messages=HELLO, max_tokens=1)
        yield client, process


def _is_ready(client: OpenAI) -> bool:
    with suppress(APIError):
        client.get(str(client.base_url.join("/health")), cast_to=object)
        return True
    return False
