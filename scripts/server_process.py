"""Starts `selfspec serve` on a free port, for the scripts that measure it."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from openai import OpenAI


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "selfspec", "serve", "--model", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (ready := re.match(r"Serving .* at (\S+)", line := server.stderr.readline())):
                print(line or sys.exit("The server did not start."), end="", file=sys.stderr)
            threading.Thread(target=server.stderr.read, daemon=True).start()  # or its log would fill the pipe
            yield OpenAI(base_url=ready[1], api_key="unused", max_retries=0), psutil.Process(server.pid)
        finally:
            server.terminate()
