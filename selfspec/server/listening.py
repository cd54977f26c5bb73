"""Takes the port, which is done before the model loads."""

import ipaddress
import os
import socket

from selfspec.errors import SelfSpecError


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0])  # IPv4, if the name has both
    except (OSError, UnicodeError) as error:
        raise SelfSpecError(f"--host {host!r} is no address ({error}). Give one such as 127.0.0.1.") from None
    try:
        listener = socket.create_server(address[:2], family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SelfSpecError(f"Cannot listen on {host}, port {port} ({cause}). Change --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small write waits for an ACK
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
