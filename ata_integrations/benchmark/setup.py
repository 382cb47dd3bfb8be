"""The model that all contestants run, and the limit that memory bandwidth sets on decoding."""

import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ata_integrations.benchmark import random_models
from ata_integrations.engine import model_loader
from ata_integrations.engine.attention.interface import get_sliding_windows
from ata_integrations.engine.cpu import has_native_bfloat16
from ata_integrations.errors import ModelError

PROBE_BYTES = 2**30
"""Far larger than any hardware cache."""


@dataclass(frozen=True)
class Setup:
    """A model, with its dtypes and device resolved from `"auto"`."""

    model: str
    dtype: str
    device: str
    transformers_dtype: str
    """The dtype of the contestants that transformers runs."""

    @classmethod
    def resolve_options(cls, model: str, dtype: str, device: str) -> Self:
        """Resolve `"auto"`. Without native bfloat16, transformers is fastest in float32."""
        device = model_loader.resolve_device(device)
        resolved_dtype = model_loader.resolve_dtype(dtype, device, model)
        prefers_float32 = dtype == "auto" and device == "cpu" and not has_native_bfloat16()
        return cls(model, resolved_dtype, device, "float32" if prefers_float32 else resolved_dtype)

    @property
    def is_random(self) -> bool:
        """Whether the model is a shape with random weights."""
        return self.model in random_models.CONFIGS

    @property
    def is_cuda(self) -> bool:
        """Whether the model is on one CUDA device."""
        return self.device.startswith("cuda")

    @property
    def description(self) -> str:
        """The model, dtype and hardware. Only timings with equal descriptions are compared."""
        dtypes = self.dtype
        if self.transformers_dtype != self.dtype:
            dtypes += f" (transformers peers: {self.transformers_dtype})"
        if self.is_cuda:
            return f"{self.model}, {dtypes}, {torch.cuda.get_device_name(self.device)}"
        cpuinfo = Path("/proc/cpuinfo")
        match = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
        unit = f"threads: {torch.get_num_threads()}" if self.device == "cpu" else self.device
        return f"{self.model}, {dtypes}, {match[1] if match else platform.processor()}, {unit}"

    def load_model(self, dtype: str) -> Any:
        """Return the model with transformers' default attention."""
        if self.is_random:
            return random_models.create_random_model(self.model, getattr(torch, dtype), self.device)
        return model_loader.load_model(self.model, dtype, self.device, False)

    def load_tokenizer(self) -> Any:
        """Return the model's tokenizer."""
        if self.is_random:
            return random_models.train_tokenizer()
        return model_loader.load_tokenizer(self.model, False)

    def load_config(self) -> Any:
        """Return the model's transformers config."""
        try:
            return random_models.CONFIGS.get(self.model) or AutoConfig.from_pretrained(self.model)
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read the config of '{self.model}': {error}") from error

    def compute_weight_bytes(self) -> int:
        """Return the weight bytes that a decode step reads: all but the input embeddings."""
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(self.load_config())
        except ValueError as error:
            raise ModelError(f"'{self.model}' is not a causal language model: {error}") from error
        count = sum(weight.numel() for _, weight in model.named_parameters(remove_duplicate=False))
        count -= model.get_input_embeddings().weight.numel()
        return int(count * getattr(torch, self.dtype).itemsize)

    def compute_kv_bytes(self, config: Any, context_length: int) -> int:
        """Return the KV bytes that a decode step reads at `context_length` tokens."""
        config = config.get_text_config()
        head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_dim = (
            getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        )
        windows = get_sliding_windows(config)
        key_count = sum(min(window or context_length, context_length) for window in windows)
        dtype = (
            model_loader.resolve_dtype("auto", self.device) if self.dtype == "int8" else self.dtype
        )
        return 2 * key_count * head_count * head_dim * getattr(torch, dtype).itemsize

    def measure_bandwidth(self) -> float:
        """Return the highest rate, in bytes per second, at which the device sums a large array."""
        array, durations = torch.ones(PROBE_BYTES // 4, device=self.device), []
        for _ in range(7):
            start = time.perf_counter()
            array.sum().item()
            durations.append(time.perf_counter() - start)
        del array
        torch.cuda.empty_cache()
        return PROBE_BYTES / min(durations)
