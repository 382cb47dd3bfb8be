"""The process-wide lock around model loading."""

import threading

LOADING_LOCK = threading.RLock()
"""Importing transformers and calling ``from_pretrained`` are not thread-safe."""
