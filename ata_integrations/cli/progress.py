"""One progress display for loading a model, instead of the libraries' bars and warnings."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from tqdm import tqdm

from ata_integrations.utils.downloads import DOWNLOAD_TQDM_CLASS

_LOADING_TEXT = "Loading the model"
_DOWNLOADING_TEXT = "Downloading model files"


@contextmanager
def show_loading_progress(console: Console) -> Iterator[None]:
    """Show one transient status line on ``console``, with the byte count of a running download.

    If ``console`` is not a terminal, print one line when the first download starts.
    """
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task_id = progress.add_task(_LOADING_TEXT)
    has_download_started = False

    class DownloadBar(tqdm):
        """Updates the status line and writes no output itself."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO()})

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal has_download_started
            if self.unit != "B" or not self.total:
                return
            if not (has_download_started or console.is_terminal):
                console.print(f"{_DOWNLOADING_TEXT}...")
            has_download_started = True
            text = f"{_DOWNLOADING_TEXT}: {self.n / 1e6:,.0f} of {self.total / 1e6:,.0f} MB"
            progress.update(task_id, description=text if self.n < self.total else _LOADING_TEXT)

    token = DOWNLOAD_TQDM_CLASS.set(DownloadBar)
    try:
        with progress:
            _silence_libraries()
            yield
    finally:
        DOWNLOAD_TQDM_CLASS.reset(token)


def _silence_libraries() -> None:
    """Disable the libraries' progress bars, and their warnings unless the user set a verbosity."""
    # transformers imports torchao if it is installed, which triggers both of these warnings.
    warnings.filterwarnings("ignore", category=SyntaxWarning)
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)

    from huggingface_hub import logging as hub_logging
    from transformers import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers_logging.set_verbosity_error()
    if "HF_HUB_VERBOSITY" not in os.environ:
        hub_logging.set_verbosity_error()
