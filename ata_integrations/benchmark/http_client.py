"""HTTP requests to a timed server. No proxy is used and no redirect is followed."""

import http.client
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from ata_integrations.errors import GenerationError

TIMEOUT_SECONDS = 3600
"""For each read. A CPU can take this long for a batch of long prompts."""


@contextmanager
def send_request(url: str, api_key: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
    """POST `body` as JSON, or GET without one. Any status but 200 raises `GenerationError`."""
    parts = urlsplit(url)
    is_https = parts.scheme == "https"
    connect = http.client.HTTPSConnection if is_https else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    try:
        with closing(connect(parts.netloc, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request(method, parts.path, data, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    detail = response.read(200).decode(errors="replace")
                    raise GenerationError(f"{url} returned status {response.status}: {detail}")
                yield response
    except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
        raise GenerationError(f"The request to {url} failed: {error!r}") from error


def is_available(url: str, api_key: str) -> bool:
    """Return whether a GET of `url` has status 200."""
    with suppress(GenerationError), send_request(url, api_key):
        return True
    return False
