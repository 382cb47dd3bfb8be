"""Load models and tokenizers, and resolve their device, dtype and limits."""

import copy
import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub.errors import (
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
)

from ata_integrations.engine.cpu import has_half_weight_kernels, has_native_bfloat16
from ata_integrations.errors import ModelError, ModelNotFoundError
from ata_integrations.utils.downloads import DOWNLOAD_TQDM_CLASS

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
DEFAULT_CONTEXT_WINDOW = 2048
_NOT_FOUND_ERRORS = (
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)


def is_name_or_path(source: Any) -> bool:
    """Whether ``source`` is a hub id or a path, rather than a loaded object."""
    return isinstance(source, str | os.PathLike)


def is_gguf_file(source: Any) -> bool:
    """Whether ``source`` names a GGUF file, on disk or as ``owner/repository/file.gguf``."""
    return (
        is_name_or_path(source)
        and os.fspath(source).endswith(".gguf")
        and not os.path.isdir(source)
    )


def _get_pretrained_keywords(source: Any, revision: str | None) -> dict[str, Any]:
    """Return the keywords with which ``from_pretrained`` finds the files of ``source``."""
    keywords = {"pretrained_model_name_or_path": source, "revision": revision}
    if not is_gguf_file(source):
        return keywords
    path = Path(source)
    is_local = path.is_absolute() or path.parent.is_dir()
    repository = path.parent if is_local else Path(*path.parts[:2])
    return keywords | {
        "pretrained_model_name_or_path": repository.as_posix(),
        "gguf_file": path.relative_to(repository).as_posix(),
    }


def resolve_device(device: str) -> str:
    """Resolve ``"auto"`` to CUDA, else MPS, else the CPU."""
    if device != "auto":
        return device
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def resolve_dtype(dtype: str, device: str, source: Any = None) -> str:
    """Resolve ``"auto"`` to bfloat16 wherever it is fast on ``device``.

    A CPU without native bfloat16 qualifies if ``cpu_linear`` can pack the model named ``source``.
    """
    if dtype != "auto":
        return dtype
    if device == "cpu":
        is_fast = has_native_bfloat16() or (has_half_weight_kernels() and _is_packable(source))
        return "bfloat16" if is_fast else "float32"
    lacks_bfloat16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(False)
    return "float16" if lacks_bfloat16 else "bfloat16"


def _is_packable(source: Any) -> bool:
    """Whether every matrix of the model named ``source`` is in a linear or embedding layer."""
    if source is None or is_gguf_file(source):
        return False
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception:  # Loading reports the cause, if there is one.
        return False
    return all(
        type(module) is torch.nn.Linear or isinstance(module, torch.nn.Embedding)
        for module in model.modules()
        if any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    )


def load_model(
    source: Any, dtype: str, device: str, trust_remote_code: bool, revision: str | None = None
) -> Any:
    """Return a model whose modules the engine may modify. A loaded ``source`` is not modified."""
    if not is_name_or_path(source):
        if revision is not None:
            raise ModelError(f"revision={revision!r} does not apply to a loaded model.")
        return _copy_modules(source, dtype, device)
    options: dict[str, Any] = {"device_map": device, "trust_remote_code": trust_remote_code}
    if dtype == "int8":
        options["quantization_config"] = _create_int8_config()
        dtype = resolve_dtype("auto", device)
    return _load_pretrained(source, revision, dtype=getattr(torch, dtype), **options)


def load_unquantized_model(source: Any, trust_remote_code: bool, revision: str | None) -> Any:
    """Load a checkpoint on the CPU in its stored dtype, so that its weights stay memory-mapped."""
    return _load_pretrained(
        source, revision, dtype="auto", device_map="cpu", trust_remote_code=trust_remote_code
    )


def _select_auto_class(keywords: dict[str, Any], trust_remote_code: bool) -> Any:
    """A text model in a multimodal wrapper, such as ``mistral3``, may have no causal LM class."""
    if "gguf_file" in keywords:  # Its config is slow to read, and it holds only a text model.
        return AutoModelForCausalLM
    with suppress(Exception):  # An adapter has no config; loading reports any other cause.
        config = AutoConfig.from_pretrained(**keywords, trust_remote_code=trust_remote_code)
        if (
            type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
            and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def _is_not_found(error: BaseException | None) -> bool:
    """Whether ``error`` or one of its causes reports a missing directory, repository or file."""
    return error is not None and (
        isinstance(error, _NOT_FOUND_ERRORS) or _is_not_found(error.__cause__ or error.__context__)
    )


def _load_pretrained(source: Any, revision: str | None, **options: Any) -> Any:
    keywords = _get_pretrained_keywords(source, revision)
    try:
        result: Any = _select_auto_class(keywords, options["trust_remote_code"]).from_pretrained(
            **keywords,
            use_safetensors=True,
            output_loading_info=True,
            tqdm_class=DOWNLOAD_TQDM_CLASS.get(),
            **options,
        )
    except Exception as error:
        device = options["device_map"]
        error_class = ModelNotFoundError if _is_not_found(error) else ModelError
        raise error_class(f"Cannot load the model '{source}' on {device}: {error}") from error
    model, loading_info = result
    if missing_keys := sorted(loading_info["missing_keys"]):  # They were randomly initialized.
        raise ModelError(
            f"'{source}' is not a complete language model: {len(missing_keys)} weights are "
            f"missing, such as {missing_keys[0]}."
        )
    return model.eval()


def load_tokenizer(source: Any, trust_remote_code: bool, revision: str | None = None) -> Any:
    """Load or validate a tokenizer. It must provide character offsets."""
    tokenizer = source
    if source == "":
        raise ModelError(
            "This model was not loaded from a directory or the hub: pass a `tokenizer`."
        )
    if is_name_or_path(source):
        try:
            keywords = _get_pretrained_keywords(source, revision)
            tokenizer = AutoTokenizer.from_pretrained(
                **keywords, trust_remote_code=trust_remote_code
            )
        except Exception as error:
            raise ModelError(
                f"Cannot load a tokenizer from '{source}'; pass one as `tokenizer`. {error}"
            ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{type(tokenizer).__name__} is not backed by the tokenizers library.")
    if not tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids:
        # transformers creates an empty tokenizer for a directory without tokenizer files.
        raise ModelError(f"The tokenizer of '{source}' is empty; pass one as `tokenizer`.")
    return tokenizer


def get_kv_cache_budget(device: torch.device) -> int:
    """Return the KV cache limit in bytes: ``ATA_KV_GB``, or half of the free memory."""
    if setting := os.environ.get("ATA_KV_GB"):
        with suppress(ValueError, OverflowError):
            if (budget_bytes := int(float(setting) * 2**30)) > 0:
                return budget_bytes
        raise ModelError(f"ATA_KV_GB must be a positive number of gigabytes, not {setting!r}")
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    free_bytes = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # Not in a container, or its limit is "max".
        memory_stats = dict(
            map(str.split, (CGROUP_DIRECTORY / "memory.stat").read_text().splitlines())
        )
        limit_bytes = int((CGROUP_DIRECTORY / "memory.max").read_text())
        free_bytes = min(free_bytes, limit_bytes - int(memory_stats["anon"]))
    return free_bytes // 2


def get_head_shape(config: Any) -> tuple[int, int]:
    """Return the layer count and the query head count, which is 0 for a model without attention."""
    return getattr(config, "num_hidden_layers", 0), getattr(config, "num_attention_heads", 0)


def get_context_window(config: Any) -> int:
    """Return the maximum sequence length, including the extension by static RoPE scaling.

    ``dynamic`` and ``longrope`` scaling choose their frequencies by the longest sequence in a
    batch, so the window ends at the length where the frequencies would change.
    """
    max_positions = int(getattr(config, "max_position_embeddings", DEFAULT_CONTEXT_WINDOW))
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = {key: value for key, value in parameters.items() if isinstance(value, dict)}
    windows = []
    for layer_type, rope in (by_layer_type or {"": parameters}).items():
        rope_type, factor = rope.get("rope_type"), rope.get("factor") or 1
        original_length = rope.get("original_max_position_embeddings") or max_positions
        if rope_type == "longrope":
            windows.append(int(original_length))
        # With per-layer parameters (Gemma 3), `max_positions` already includes a linear factor.
        elif rope_type == "yarn" or (rope_type == "linear" and not by_layer_type):
            windows.append(max(max_positions, int(original_length * factor)))
        # A sliding-window layer attends only over short distances, at any position.
        elif rope_type == "dynamic" or layer_type != "sliding_attention":
            windows.append(max_positions)
    return min(windows, default=max_positions)


def _copy_modules(model: Any, dtype: str, device: str) -> Any:
    """Copy the module tree of ``model``, sharing its parameters and buffers."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generation_config"):
        raise ModelError(
            "`model` must be a hub id, a directory or a causal language model from transformers, "
            f"not {type(model).__name__}."
        )
    if dtype not in ("auto", str(model.dtype).removeprefix("torch.")) or device != "auto":
        raise ModelError("A loaded model keeps its dtype and device; leave both at 'auto'.")
    generation_config = copy.deepcopy(model.generation_config)  # A PEFT wrapper may override it.
    model = getattr(model, "_orig_mod", model)  # Unwrap torch.compile.
    if hasattr(model, "get_base_model"):  # PEFT puts its adapters inside the base model's layers.
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("PEFT adapters that add virtual tokens are not supported.")
        model = model.get_base_model()
    weights = itertools.chain(model.parameters(), model.buffers())
    with _ShareTensorsMode():
        model_copy = copy.deepcopy(model, {id(weight): weight for weight in weights})
    model_copy.generation_config = generation_config
    return model_copy.eval()


class _ShareTensorsMode(TorchFunctionMode):
    """Makes ``deepcopy`` share all tensors, such as offloaded weights and quantization tables."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _create_int8_config() -> Any:
    try:
        from torchao.quantization import Int8WeightOnlyConfig
    except ImportError:
        raise ModelError("dtype='int8' needs torchao: install the `int8` extra.") from None
    from transformers import TorchAoConfig

    return TorchAoConfig(Int8WeightOnlyConfig())
