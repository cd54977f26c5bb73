"""Who may call the server: by a request's key, the host that it names, and the page that it comes from."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress

from fastapi import Request

from selfspec.errors import SelfSpecError
from selfspec.server.errors import ApiError

LOCAL_NAMES = ("localhost", "host.docker.internal")
# How the names of the headers begin that proxies add.
FORWARDING = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip", "true-client-ip", "x-envoy-")


class Access:
    def __init__(
        self,
        api_key: str | None = None,
        metrics_key: str | None = None,
        hosts: Sequence[str] | None = (),
        origins: Sequence[str] = (),
        proxies: Sequence[str] = (),
        has_metrics: bool = False,
    ) -> None:
        """A server on loopback answers to its usual names, to `hosts`, and to the names of `proxies`.

        With None for `hosts` it answers to any.
        """
        self.api_key = api_key
        self.metrics_key = metrics_key
        self.has_metrics = has_metrics or metrics_key is not None
        self.proxies = set(map(_without_port, proxies))
        self.hosts = None if hosts is None else {*LOCAL_NAMES, *map(_without_port, hosts), *self.proxies}
        self.origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s]+", origin):
                raise SelfSpecError(f"--allow-origin takes a site such as http://localhost:3000, not {origin!r}.")

    def is_forwarded(self, request: Request) -> bool:
        """By default nginx adds no header, but it speaks HTTP/1.0, which no client does."""
        return (
            any(name.startswith(FORWARDING) for name in request.headers)
            or request.scope["http_version"] == "1.0"
            or _without_port(request.headers.get("host", "")) in self.proxies
        )

    async def check_host(self, request: Request) -> None:
        """Any web page can point a name of its own at loopback, and then call the server. A key stops that too."""
        host = _without_port(request.headers.get("host", "localhost"))
        if self.api_key is not None or self.hosts is None or host in self.hosts or host.endswith(".localhost"):
            return
        if _address(host) is None:
            message = f"The server does not answer to {host:.200}. Start it with --allow-host or --api-key."
            raise ApiError(message, status=403, code="host_not_allowed")

    async def check_key(self, request: Request) -> None:
        _check(request, self.api_key)

    async def check_operator(self, request: Request) -> None:
        """Two readings of the metrics give away the length and the timing of the request between them."""
        if not self.has_metrics:
            message = "The metrics are off. Start the server with --metrics or --metrics-key."
            raise ApiError(message, status=404, code="metrics_off")
        peer = _address(request.client.host if request.client else "")
        is_local = peer and peer.is_loopback and not self.is_forwarded(request) and "origin" not in request.headers
        if self.metrics_key is None and not is_local:
            message = "Only this machine can read the metrics. Start the server with --metrics-key."
            raise ApiError(message, status=403, code="metrics_not_allowed")
        _check(request, self.metrics_key or self.api_key)


def keys_in(request: Request) -> tuple[str, str]:
    """Returns the header in which OpenAI's clients send a key, and the one in which Anthropic's do."""
    return request.headers.get("authorization", ""), request.headers.get("x-api-key", "")


def _check(request: Request, key: str | None) -> None:
    if key is None:
        return
    authorization, plain = keys_in(request)
    scheme, _, bearer = authorization.partition(" ")
    given = [bearer, plain] if scheme.lower() == "bearer" else [plain]
    if not any(secrets.compare_digest(one.strip().encode("latin-1"), key.encode()) for one in given):
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise ApiError(message, status=401, code="invalid_api_key")


def _without_port(host: str) -> str:
    return re.sub(r":\d*\Z", "", host).strip("[]").lower()


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None
