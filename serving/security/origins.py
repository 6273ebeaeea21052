"""Keeps web pages out. A browser lets any page send requests to a daemon that it can reach."""

import ipaddress
import socket
from collections.abc import Mapping
from functools import lru_cache

from npu.errors import quoted
from serving.errors import ForbiddenError

# Nobody can register a name under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")
_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For")


def check_origin(headers: Mapping[str, str]) -> None:
    """Refuse cross-site request forgery. Only browsers send the headers that this reads."""
    if site := headers.get("Sec-Fetch-Site"):
        is_foreign = site not in ("same-origin", "none")
    elif origin := headers.get("Origin"):
        is_foreign = origin.partition("://")[2].lower() != headers.get("Host", "").lower()
    else:
        return
    # A page can send a token only if a proxy's CORS policy has let it.
    if is_foreign and not headers.get("Authorization", "").lower().startswith("bearer "):
        raise ForbiddenError(
            "a web page of another origin may not call the daemon; put a proxy in front that "
            "allows the origin, and send a bearer token"
        )


def check_host(headers: Mapping[str, str]) -> None:
    """Refuse DNS rebinding, in which a page's own name is made to resolve to loopback."""
    if _is_private(host := headers.get("Host", "")):
        return
    is_browser = "Origin" in headers or headers.get("User-Agent", "").startswith("Mozilla/")
    if is_browser or not any(name in headers for name in _PROXY_HEADERS):
        raise ForbiddenError(
            f"Host: expected localhost or an IP address, got {quoted(host)}; a proxy must set "
            "X-Forwarded-For, or the daemon needs --token-file"
        )


@lru_cache(maxsize=64)
def _is_private(host: str) -> bool:
    """Whether no stranger can decide what this name, which may have a port, resolves to."""
    name = host.lower().partition(":")[0].removesuffix(".")
    if "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name == socket.gethostname().lower():
        return True  # The start of an IPv6 address has no dot either.
    try:
        return bool(ipaddress.IPv4Address(name))
    except ValueError:
        return False
