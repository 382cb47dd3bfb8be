"""Downloads from the Hugging Face Hub, and the hook through which a caller observes them."""

from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from threading import Thread

DOWNLOAD_TQDM_CLASS: ContextVar[type | None] = ContextVar("DOWNLOAD_TQDM_CLASS", default=None)
"""The ``tqdm_class`` that the loaders pass to the hub client. ``None`` selects the client's own."""
TIMEOUT_SECONDS = 5.0
"""How long the hub may take to respond before a download is abandoned."""


def download_file(repository: str, revision: str, filename: str) -> str:
    """Return the path of a cached file. If it is missing, download it or fail quickly."""
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    download = partial(hub.hf_hub_download, repository, filename, revision=revision)
    try:
        return download(local_files_only=True)
    except LocalEntryNotFoundError:
        response: Future[object] = Future()

    def request_metadata() -> None:
        try:
            url = hub.hf_hub_url(repository, filename, revision=revision)
            response.set_result(hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS))
        except Exception as error:
            response.set_exception(error)

    # The client retries, and a name lookup has no timeout.
    Thread(target=request_metadata, daemon=True).start()
    response.result(TIMEOUT_SECONDS)
    return download(tqdm_class=DOWNLOAD_TQDM_CLASS.get())
