"""The uvicorn server of ``ata serve``."""

import socket
import sys

import uvicorn

from ata_integrations.errors import ATAError
from ata_integrations.model import LocalModel
from ata_integrations.serving import API_KEY_VARIABLE
from ata_integrations.serving.access import is_loopback, resolve_api_key
from ata_integrations.serving.app import create_app
from ata_integrations.utils.terminal import escape_control_characters

SHUTDOWN_TIMEOUT_SECONDS = 25  # Kubernetes kills a pod 30 seconds after SIGTERM.


def run_server(
    llm: LocalModel, host: str, port: int, api_key: str | None, max_pending: int
) -> None:
    """Serve until SIGINT or SIGTERM, then give running requests time to finish."""
    if not resolve_api_key(api_key) and not is_loopback(host):
        raise ATAError(
            f"host={host!r} is not a loopback address, so the server requires an API key. "
            f"Set {API_KEY_VARIABLE}."
        )
    # Bind first, so that a port conflict is reported before the slow model load.
    with _bind_socket(host, port) as listener:
        llm.engine.capacity = max_pending
        config = uvicorn.Config(
            create_app(llm, api_key), timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
        )
        listener.listen(config.backlog)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        model_id = escape_control_characters(llm.model_id)
        print(f"Serving {model_id} at http://{address}/v1", file=sys.stderr, flush=True)
        uvicorn.Server(config).run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio sets TCP_NODELAY only on sockets created with IPPROTO_TCP.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ATAError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener
