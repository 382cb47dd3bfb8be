"""Detect changes to the directories and objects that an engine was built from.

The checks run on every request, so they compare metadata and never read a weight.
"""

import copy
import fnmatch
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ata_integrations.backends.peft_layers import find_adapter_layers, get_adapter_state
from ata_integrations.engine.model_loader import is_gguf_file, is_name_or_path

_CHECKPOINT_GLOBS = (
    "*.safetensors",
    "*.gguf",
    "*.safetensors.index.json",
    "*config.json",
    "*.jinja",
    "tokenizer.*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "modeling*.py",
)
_CHECKPOINT_FILE_PATTERN = re.compile("|".join(map(fnmatch.translate, _CHECKPOINT_GLOBS)))

type FileStats = list[tuple[str, int, int]]


class SourceMonitor:
    """Compares the current state of its sources with snapshots taken when they were added."""

    def __init__(self) -> None:
        self.directory_stats: dict[str, FileStats] = {}
        """The name, size and modification time of each checkpoint file, by directory."""
        self._snapshots: list[tuple[Callable[[], Any], Any]] = []

    def add_source(self, source: Any) -> None:
        """Monitor a directory, a loaded model or a loaded tokenizer. A hub id is ignored."""
        if is_name_or_path(source):
            if is_gguf_file(source):
                source = os.path.dirname(source) or "."
            if os.path.isdir(source):
                path = os.path.abspath(source)
                self.directory_stats.setdefault(path, _stat_checkpoint_files(path))
        elif isinstance(source, nn.Module) and hasattr(source, "generation_config"):
            self._add_model(source)
        elif hasattr(source, "backend_tokenizer"):
            self._add_snapshot(partial(_get_tokenizer_state, source))

    def has_changed(self) -> bool:
        """Whether a source differs from its snapshot. Deleting a file is not a change."""
        return any(get_state() != snapshot for get_state, snapshot in self._snapshots) or any(
            not set(_stat_checkpoint_files(path)).issubset(snapshot)
            for path, snapshot in self.directory_stats.items()
        )

    def _add_snapshot(self, get_state: Callable[[], Any]) -> None:
        self._snapshots.append((get_state, copy.deepcopy(get_state())))

    def _add_model(self, model: Any) -> None:
        adapter_layers = find_adapter_layers(model).values()
        self._add_snapshot(lambda: (vars(model.config), vars(model.generation_config)))
        self._add_snapshot(lambda: list(map(get_adapter_state, adapter_layers)))
        self._add_snapshot(_ModuleTree(model).get_state)


class _ModuleTree:
    """Flat lists of a model's containers, which are much faster to scan than ``modules()``."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        containers: list[dict[Any, Any]] = [
            container
            for module in modules
            for container in (module._modules, module._parameters, module._buffers)
        ]
        self._views = [
            container.values()
            for container in containers
            if container and not any(map(_is_offloaded, container.values()))
        ]
        self._members = list(chain.from_iterable(self._views))
        self._weights = [member for member in self._members if type(member) is nn.Parameter]
        # A container is never called, and neither are its hooks.
        layers = [m for m in modules if not isinstance(m, nn.ModuleDict | nn.ParameterDict)]
        self._hooks = [hooks for m in layers for hooks in (m._forward_hooks, m._forward_pre_hooks)]

    def get_state(self) -> tuple[Any, ...]:
        """Return a value that changes when a submodule, tensor, storage or hook is replaced."""
        members = list(chain.from_iterable(self._views))
        return (
            len(members),
            all(new is old for new, old in zip(members, self._members, strict=False)),
            list(map(Tensor.data_ptr, self._weights)),
            list(chain.from_iterable(filter(None, self._hooks))),
        )


def _is_offloaded(member: Any) -> bool:
    """Whether ``member`` is a placeholder, which accelerate replaces in each forward pass."""
    return isinstance(member, Tensor) and member.is_meta


def _get_tokenizer_state(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer.chat_template, tokenizer.eos_token, len(tokenizer)


def _stat_checkpoint_files(directory: str) -> FileStats:
    file_stats = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        for entry in entries:
            if _CHECKPOINT_FILE_PATTERN.match(entry.name) and entry.is_file():
                file_stats.append((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns))
    return sorted(file_stats)
