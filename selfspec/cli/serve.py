"""selfspec serve"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from selfspec.cli import options
from selfspec.cli.console import console
from selfspec.errors import SelfSpecError

if TYPE_CHECKING:
    from selfspec.server.served_models import ServedModels

EXTRA = ("fastapi", "uvicorn", "llguidance", "prometheus_client")
REPORT_SECONDS = 20


@options.with_loading
def serve(
    loading: options.Loading,
    given: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: options.Model = None,
    adapter: options.AdapterName = None,
    name: Annotated[str | None, Option(help="What requests call the model. By default --model, as typed.")] = None,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="One more LoRA of the same base, or a head trained for one. Repeatable."),
    ] = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="SELFSPEC_API_KEY", help="Refuse requests that lack it.")] = None,
    metrics: Annotated[bool, Option("--metrics", help="Opens /metrics to every program on this machine.")] = False,
    metrics_key: Annotated[
        str | None, Option(envvar="SELFSPEC_METRICS_KEY", help="Opens /metrics to whoever sends it.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the server. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name under which a proxy passes requests on. Repeatable.")
    ] = None,
    max_running: Annotated[int, Option(min=1, help="How many answers are written at once.")] = 16,
    cache_memory: Annotated[
        int | None,
        Option(
            min=1,
            metavar="MB",
            help="For all KV caches. Running answers come first. By default half of the free memory.",
        ),
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="How many more requests may wait. One more gets a 429.")] = 64,
    max_model_len: Annotated[
        int | None, Option(min=2, help="The most tokens of a prompt and its answer. By default the model's limit.")
    ] = None,
    shutdown_timeout: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long open requests may take after SIGTERM.")
    ] = 25,
    remember: Annotated[
        bool | None,
        Option(
            help="Reuse any earlier prompt or answer, which timing gives away to other clients; or none. "
            "By default a client reuses only a whole system prompt and its own earlier turns.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Answer OpenAI's and Anthropic's clients over HTTP."""
    model = options.one_model(given, model)
    missing = [package for package in EXTRA if find_spec(package) is None]
    if missing:
        raise SelfSpecError(f'The server needs {", ".join(missing)}. In selfspec\'s folder: pip install ".[serve]"')
    for flag, key in (("--api-key", api_key), ("--metrics-key", metrics_key)):
        if key is not None and not (key.isascii() and key.isprintable() and key.split() == [key]):
            raise SelfSpecError(f"{flag} must be ASCII text with no spaces, and not empty. Choose another.")
    loras = _parse_loras(lora or [])
    from selfspec.server.access import Access
    from selfspec.server.transport import is_loopback, listen, url

    with listen(host, port) as listener:
        hosts = [host] if is_loopback(listener) else None
        access = Access(api_key, metrics_key, hosts, allow_origin or (), allow_host or (), metrics)
        from selfspec.server.lifecycle import Server

        with _reporting(f"Loading {options.names(model, adapter)[0]}"):
            models = _load(loading, model, adapter, name, loras, remember is not False)
        server = Server(
            models,
            access,
            max_queue=max_queue,
            max_running=max_running,
            memory=None if cache_memory is None else cache_memory * 10**6,
            max_model_len=max_model_len,
            trusts_clients=bool(remember),
            log=console.print,
        )
        for served in dict.fromkeys(models.served.values()):
            console.print(models.describe(served))
        if api_key is None and not is_loopback(listener):
            console.print("Anyone who reaches this port can use the model. To stop that: --api-key", style="yellow")
        _on_signal("SIGTERM", server.drain, shutdown_timeout)
        _on_signal("SIGHUP", server.reload)
        with suppress(KeyboardInterrupt):
            console.print(f"Serving {', '.join(models.served)} at {url(listener)}")
            server.run(listener)


@contextmanager
def _reporting(work: str) -> Iterator[None]:
    """A log gets none of the libraries' progress bars, so it is told now and then that the work goes on."""
    start = time.monotonic()
    done = threading.Event()

    def report() -> None:
        while not done.wait(REPORT_SECONDS):
            console.print(f"{work}: {time.monotonic() - start:.0f} s so far.")

    console.print(f"{work}.")
    if not console.is_terminal:
        threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _on_signal(name: str, action: Callable[..., None], *arguments: Any) -> None:
    """The handler runs on the model's thread, which must not wait. Windows has no SIGHUP."""
    if number := getattr(signal, name, None):
        signal.signal(number, lambda *_: threading.Thread(target=action, args=arguments, daemon=True).start())


def _load(
    loading: options.Loading,
    model: str | None,
    adapter: str | None,
    name: str | None,
    loras: dict[str, str],
    remember: bool,
) -> "ServedModels":
    import torch

    from selfspec.loading.sharing import NeedsStockWeights
    from selfspec.server.served_models import ServedModels

    def load(**changes: Any) -> ServedModels:
        loaded = loading.load(model, adapter, remember=remember, **changes)
        return ServedModels(loaded, name or options.names(model, adapter)[0], loras, is_renamed=bool(name))

    with suppress(NeedsStockWeights):
        return load()
    console.print(
        "A --lora computes with the base's own weights, as a DoRA does. "
        "So the model loads again without the CPU kernel, and runs slower."
    )
    return load(pack=False, dtype=torch.float32)  # in which the kernel computes too


def _parse_loras(pairs: list[str]) -> dict[str, str]:
    loras: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path):
            raise SelfSpecError(f"--lora takes NAME=PATH, such as tickets=./my-lora, not {pair!r}.")
        if name in loras:
            raise SelfSpecError(f"Two models are named {name}. Give --lora another name.")
        loras[name] = str(Path(path).expanduser()) if path.startswith("~/") else path  # zsh leaves it after an =
    return loras
