"""Convert a sampler's log-probabilities from token ids to text."""

from ata_integrations.engine.chat_template import ChatTemplate
from ata_integrations.engine.sampler import SampledLogprobs
from ata_integrations.protocol.outputs import TokenLogprob


def decode_logprobs(
    template: ChatTemplate, token_id: int, sampled: SampledLogprobs
) -> TokenLogprob:
    """Return the entry for ``token_id``, the token that ``sampled`` describes."""
    # Some tokenizers drop the leading space of a text's first token.
    context_ids = template.encode("a")
    context_length = len(template.decode(context_ids))

    def decode_token(token_id: int) -> str:
        return template.decode([*context_ids, token_id])[context_length:]

    top_logprobs = (TokenLogprob(decode_token(top), value) for top, value in sampled.top_logprobs)
    return TokenLogprob(decode_token(token_id), sampled.logprob, tuple(top_logprobs))
