"""Listen addresses, and the sockets bound to them."""

import errno
import ipaddress
import socket
from pathlib import Path

_BACKLOG = 512


def bind(address: str, flag: str) -> socket.socket:
    """A listening socket on ``HOST:PORT``, ``:PORT`` (every interface) or ``unix:PATH``."""
    try:
        if address.startswith("unix:"):
            return _bind_unix(Path(address.removeprefix("unix:").removeprefix("//")))
        host, colon, port = address.rpartition(":")
        if not colon or not port.isdecimal() or int(port) > 65535 or "/" in host:
            raise ValueError(f"{flag}: {address!r} is not an address; write HOST:PORT, :PORT or unix:PATH")
        return _bind_tcp(host.strip("[]"), int(port))
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ValueError(f"{address} is in use; stop what listens there, or choose another {flag}") from None
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ValueError(f"cannot listen on {address}: {cause}; check {flag}") from None


def _bind_tcp(host: str, port: int) -> socket.socket:
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
    # If a name such as "localhost" has both kinds of address, take the IPv4 one, which clients use by default.
    family, *_, address = min(socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM))
    return socket.create_server(address, family=family, backlog=_BACKLOG)


def _bind_unix(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # Left behind by a process that was killed.
                path.unlink()
    elif path.exists():
        raise OSError(errno.EEXIST, "it exists and is not a socket")
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(path))
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def release(listener: socket.socket) -> None:
    if listener.family == socket.AF_UNIX:
        Path(listener.getsockname()).unlink(missing_ok=True)
    listener.close()


def address_of(listener: socket.socket) -> str:
    """The address that was really bound, which tells the port when 0 was asked for."""
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_local(listener: socket.socket) -> bool:
    return listener.family == socket.AF_UNIX or ipaddress.ip_address(listener.getsockname()[0]).is_loopback
