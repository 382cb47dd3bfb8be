"""Access control: a bearer token if an API key is set, otherwise direct loopback clients only."""

import ipaddress
import os
import secrets
from urllib.parse import urlsplit

from starlette.requests import Request

from ata_integrations.serving import API_KEY_VARIABLE
from ata_integrations.serving.api_errors import APIError

_PROXY_HEADERS = {"forwarded", "via"}
_PROXY_HEADER_PREFIX = "x-forwarded-"
_CLIENT_IP_HEADER_SUFFIX = "-ip"  # X-Real-IP, X-Client-IP, True-Client-IP, CF-Connecting-IP.


def resolve_api_key(api_key: str | None = None) -> str:
    """Return ``api_key``, or ``ATA_API_KEY`` if it is blank, or ``""`` if neither is set."""
    return (api_key or "").strip() or os.environ.get(API_KEY_VARIABLE, "").strip()


def is_loopback(host: str) -> bool:
    """Return whether ``host`` is a loopback address or ``localhost``, without a DNS lookup."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check_access(request: Request, api_key: str) -> None:
    """Raise ``APIError`` unless ``request`` is authorized."""
    if api_key:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_valid = secrets.compare_digest(token.strip().encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not is_valid:
            raise APIError(401, "The API key is missing or invalid.", "invalid_api_key")
    elif _is_proxied(request) or not _is_local(request):
        message = (
            f"{API_KEY_VARIABLE} is not set, so this server accepts only unproxied requests "
            "from localhost."
        )
        raise APIError(403, message, "api_key_required")


def _is_proxied(request: Request) -> bool:
    # A reverse proxy on this machine connects from loopback on behalf of remote clients.
    return any(
        name in _PROXY_HEADERS
        or name.startswith(_PROXY_HEADER_PREFIX)
        or name.endswith(_CLIENT_IP_HEADER_SUFFIX)
        for name in request.headers
    )


def _is_local(request: Request) -> bool:
    # The peer address is not sufficient: a web page can reach loopback through a local browser.
    host_url = f"//{request.headers.get('host', 'localhost')}"
    urls = (host_url, request.headers.get("origin", host_url))
    try:
        hosts = [urlsplit(url).hostname or "" for url in urls]
    except ValueError:
        return False
    return all(map(is_loopback, [*hosts, request.client.host] if request.client else hosts))
