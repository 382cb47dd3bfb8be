"""Translate the `llm=` keyword of `ChatHuggingFace`, without importing its package."""

from typing import Any

from ata_integrations.errors import RequestError

_PADDING_KEYWORDS = ("pad_token_id",)


def get_pipeline_keywords(llm: Any) -> dict[str, Any]:
    """Return the model, tokenizer and generation keywords of a `HuggingFacePipeline`."""
    if (pipeline := getattr(llm, "pipeline", None)) is None:
        raise RequestError(f"llm must be a HuggingFacePipeline, got {type(llm).__name__}.")
    # transformers has no public accessor for the keywords that a pipeline was created with.
    keywords = dict(getattr(pipeline, "_generate_kwargs", {}))
    if (config := keywords.pop("generation_config", None)) is not None:
        keywords = config.to_diff_dict() | keywords
        del keywords["transformers_version"]
    keywords = {name: value for name, value in keywords.items() if name not in _PADDING_KEYWORDS}
    return keywords | {"model": pipeline.model, "tokenizer": pipeline.tokenizer}
