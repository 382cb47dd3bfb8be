"""Checking a request against a model, on the caller's thread."""

from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.errors import ProfileError, PromptTooLongError, RequestError
from ata_integrations.protocol.request import Request
from ata_integrations.steering.profile import HeadProfile

MAX_CHARACTERS_PER_TOKEN = 64
"""A prompt with more characters than this times the context window is not even tokenized."""


def validate_prompt_text(request: Request, model: LoadedModel) -> None:
    """Reject an empty prompt, and one that is certainly too long, before identification."""
    last = request.messages[-1] if request.messages else None
    is_blank = not any(turn.content.strip() or turn.tool_calls for turn in request.messages)
    if is_blank or (last and last.role == "user" and not last.content.strip()):
        raise RequestError("The prompt is empty.")
    text, window = request.get_prompt_text(), model.context_window
    is_over_limit = model.chat_template.is_over_token_limit
    if len(text) > window * MAX_CHARACTERS_PER_TOKEN or is_over_limit(text, window):
        raise PromptTooLongError(
            f"The prompt has {len(text)} characters and exceeds the context window of "
            f"{window} tokens."
        )
    max_slots = model.runner.kv_cache.max_slots
    if max_slots < window and is_over_limit(text, max_slots):
        raise PromptTooLongError(
            f"The prompt has {len(text)} characters and exceeds the {max_slots} KV cache slots. "
            "Send a shorter prompt, or increase ATA_KV_GB."
        )


def validate_prompt_length(token_count: int, context_window: int) -> None:
    """Reject a rendered prompt that leaves no position for an output token."""
    if token_count >= context_window:
        raise PromptTooLongError(
            f"The prompt has {token_count} tokens; the prompt and at least one output token must "
            f"fit in the context window of {context_window} tokens."
        )


def validate_profile(profile: HeadProfile | None, request: Request, model: LoadedModel) -> None:
    """Reject a profile for other weights, and a missing one that the steering mode requires."""
    if profile is None:
        if request.steering.requires_profile:
            raise ProfileError(
                f"steering={request.steering.mode!r} requires a head profile. Create one with "
                f"`ata calibrate --model {model.name}` or `llm.calibrate()`."
            )
        return
    layer_count, head_count = model.head_shape
    is_in_range = all(head.layer < layer_count and head.head < head_count for head in profile.heads)
    if not (is_in_range and profile.is_valid_for(model.weight_signature)):
        raise ProfileError(
            f"The head profile was calibrated for other weights ({profile.model}) than those of "
            f"{model.name}. Run `ata calibrate` to create a matching profile."
        )
