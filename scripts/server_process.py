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
    """`selfspec serve`, from this checkout or another."""
    command = [sys.executable, "-m", "selfspec", "serve", "--model", model, *flags]
    return _running(command, checkout and os.path.realpath(checkout))


def llama_serving(program: str, gguf: str, slots: int) -> AbstractContextManager[Server]:
    """llama.cpp's server, on as many threads as selfspec takes. It reuses no prompt."""
    sizes = ["--parallel", slots, "--ctx-size", 1024 * slots, "--threads", torch.get_num_threads()]
    return _running([program, "--model", gguf, *map(str, sizes), "--no-cache-prompt", "--cache-ram", "0"])


@contextmanager
def _running(command: list[str], checkout: str | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = DefaultHttpxClient(trust_env=False)
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0, http_client=direct)
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    variables = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=checkout, env=variables) as server,
    ):
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()[-2000:]}\nThe server did not start.")
                time.sleep(0.2)
            yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def _is_ready(client: OpenAI) -> bool:
    with suppress(APIError):
        client.chat.completions.create(model=client.models.list().data[0].id, messages=HELLO, max_tokens=1)
        return True
    return False
