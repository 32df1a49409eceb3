"""The proxy variables, read as obstore reads them, so that a listing and its bytes go one way."""

import base64
import contextlib
import ipaddress
import os
import urllib.request
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from weightwire.errors import InvalidInput, Unauthorized


def proxy_for(url: SplitResult) -> SplitResult | None:
    proxy, exempt = (
        _variable(f"{url.scheme}_proxy") or _variable("all_proxy"),
        _variable("no_proxy"),
    )
    if not proxy or _is_exempt(url, exempt):
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme == "http" and parts.hostname and parts.port != 0:
            return parts
    raise InvalidInput(
        f"The proxy for {url.hostname} is not of the form http://HOST:PORT: correct "
        f"{url.scheme.upper()}_PROXY or ALL_PROXY, or add that host to NO_PROXY"
    )


def proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    secret = unquote_to_bytes(os.fsencode(f"{proxy.username}:{proxy.password or ''}"))
    return {"Proxy-Authorization": f"Basic {base64.b64encode(secret).decode()}"}


def proxy_refusal() -> Unauthorized:
    return Unauthorized(
        "The proxy refuses this client (407): give its user and password in HTTPS_PROXY or "
        "HTTP_PROXY, as http://USER:PASSWORD@HOST:PORT"
    )


def _is_exempt(url: SplitResult, exempt: str) -> bool:
    for item in exempt.split(","):
        with contextlib.suppress(ValueError):
            network = ipaddress.ip_network(item.strip(), strict=False)
            if ipaddress.ip_address(str(url.hostname)) in network:
                return True
    bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    return bool(bypass(url.netloc, {"no": exempt}))


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper()) or "").strip()
