"""A loaded model with its tokenizer, identity and generation limits."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ata_integrations.backends.peft_layers import validate_adapter_state
from ata_integrations.backends.source_monitor import SourceMonitor
from ata_integrations.backends.weight_sampling import compute_weight_signature
from ata_integrations.engine import model_loader
from ata_integrations.engine.chat_template import ChatTemplate
from ata_integrations.engine.generate_runner import GenerateRunner
from ata_integrations.engine.runner_selection import create_runner
from ata_integrations.engine.weight_updates import count_weight_updates
from ata_integrations.errors import RequestError
from ata_integrations.formats import FormatBuilder
from ata_integrations.protocol.request import Sampling
from ata_integrations.steering.profile import WeightSignature

SELF_TEST_MESSAGES = [
    {"role": "user", "content": "What is the capital of France, and on which river does it lie?"}
]
SELF_TEST_TOKEN_COUNT = 32
_PROVENANCE_KEYS = ("transformers_version", "_name_or_path", "_from_model_config")


class LoadedModel:
    """Loads a model and its tokenizer. Raises ``ModelError`` if no runner can run the model."""

    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        dtype: str,
        device: str,
        trust_remote_code: bool,
        revision: str | None = None,
    ) -> None:
        owns_weights = model_loader.is_name_or_path(source)
        self.source_monitor = SourceMonitor()
        self.source_monitor.add_source(source)  # First, so a write during the load is detected.
        load_model = partial(
            model_loader.load_model, source, dtype, device, trust_remote_code, revision
        )
        model = load_model()
        validate_adapter_state(model)
        self.name = str(source if model_loader.is_gguf_file(source) else model.name_or_path)
        if owns_weights:
            self.source_monitor.add_source(self.name)  # The base model of an adapter directory.

        if tokenizer is None:  # An adapter directory may rely on its base model's tokenizer.
            has_tokenizer = owns_weights and Path(source, "tokenizer_config.json").exists()
            tokenizer = source if has_tokenizer else self.name
        self.source_monitor.add_source(tokenizer)
        tokenizer_revision = revision if tokenizer == source else None
        self.tokenizer = model_loader.load_tokenizer(
            tokenizer, trust_remote_code, tokenizer_revision
        )
        self.chat_template = ChatTemplate(self.tokenizer)

        config = model.config.get_text_config()
        self.head_shape = model_loader.get_head_shape(config)
        self.context_window = model_loader.get_context_window(config)
        self.vocab_size: int = model.get_input_embeddings().num_embeddings
        self.generation_config = model.generation_config
        self.eos_token_ids = _get_eos_token_ids(self.generation_config, self.tokenizer)

        self._config, self._dtype = model.config, dtype if owns_weights else str(model.dtype)
        self._shared_weights = [
            weight for weight in model.parameters() if not (owns_weights or weight.is_inference())
        ]
        self._signature_version = self._get_weight_version()
        # Before the self-test, which repacks owned weights into a device-specific layout.
        self._signature = compute_weight_signature(
            model_loader.load_unquantized_model(source, trust_remote_code, revision)
            if dtype == "int8"
            else model
        )

        token_ids = self.chat_template.render(SELF_TEST_MESSAGES).tokens[-SELF_TEST_TOKEN_COUNT:]
        self.runner, logits = create_runner(model, token_ids, load_model if owns_weights else None)
        self.formats = FormatBuilder(self.tokenizer, len(logits), self.eos_token_ids)

    @property
    def fallback_reason(self) -> str | None:
        """Why the model runs on its own ``generate``, without masks; ``None`` on our attention."""
        return self.runner.reason if isinstance(self.runner, GenerateRunner) else None

    def get_context_window(self, settings: Sampling) -> int:
        """Return the model's context window, or that of ``settings`` if it is lower."""
        return min(self.context_window, settings.context_window or self.context_window)

    def validate_token_ids(self, token_ids: Iterable[int], field_name: str) -> None:
        """Raise ``RequestError`` if a caller's ``token_ids`` are not all in the vocabulary."""
        if (token_id := max(token_ids, default=0)) >= self.vocab_size:
            raise RequestError(
                f"{field_name} has the token id {token_id}, which is out of range for "
                f"vocab_size={self.vocab_size}."
            )

    @property
    def weight_signature(self) -> WeightSignature:
        """The signature of the weights, recomputed after the caller updates them in place."""
        if (version := self._get_weight_version()) != self._signature_version:
            self._signature = compute_weight_signature(self.runner.model)
            self._signature_version = version
        return self._signature

    @property
    def fingerprint(self) -> str:
        """The key of head profiles, equal in every dtype and on every device."""
        return self.weight_signature.fingerprint

    @property
    def digest(self) -> str:
        """The key of cached replies and results.

        It covers the weight values, enabled adapters, dtype, configs and tokenizer. File stats and
        tensor versions are included to detect an edit outside the sampled rows.
        """
        weight_state = (
            self.weight_signature.value_digest,
            [weight._version for weight in self._shared_weights],
            list(self.source_monitor.directory_stats.values()),
        )
        return hashlib.sha256(f"{weight_state}{self._settings_digest}".encode()).hexdigest()

    @cached_property
    def _settings_digest(self) -> str:
        configs = [
            {key: value for key, value in config.to_dict().items() if key not in _PROVENANCE_KEYS}
            for config in (self._config, self.generation_config)
        ]
        settings = (self._dtype, configs, self.tokenizer.chat_template, sorted(self.eos_token_ids))
        text = json.dumps(settings, default=str) + self.chat_template.backend_tokenizer.to_str()
        return hashlib.sha256(text.encode()).hexdigest()

    def _get_weight_version(self) -> int:
        """Return a counter that increases when the weights shared with the caller are updated."""
        return count_weight_updates(self._shared_weights) if self._shared_weights else 0


def _get_eos_token_ids(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    configured = generation_config.eos_token_id
    token_ids = configured if isinstance(configured, list) else [configured]
    return frozenset({*token_ids, tokenizer.eos_token_id} - {None})
