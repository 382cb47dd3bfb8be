"""A prompt and a forced reply, with the sub-task of each reply token."""

from dataclasses import dataclass

import numpy as np

from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.protocol.request import Request
from ata_integrations.steering.steerer import IntArray, TokenLayout
from ata_integrations.structure import Structure


@dataclass(frozen=True)
class Transcript:
    """The token ids of a prompt followed by its reply."""

    layout: TokenLayout
    tokens: list[int]
    leaf_indices: IntArray
    """[tokens] the index of the leaf that each reply token answers; -1 for prompt tokens."""

    @classmethod
    def from_answers(
        cls, loaded_model: LoadedModel, structure: Structure, answers: list[str]
    ) -> Transcript:
        """Build the transcript whose reply concatenates ``answers``, one per leaf."""
        spans = [(leaf.start, leaf.end) for leaf in structure.leaves()]
        messages = [{"role": "user", "content": structure.text}]
        request = Request.build(messages=messages, reasoning=False)  # `answers` have none.
        options = loaded_model.formats.build_format(request).template_options
        prompt = loaded_model.chat_template.render(messages, None, 0, spans, options=options)
        tokens, leaf_indices = list(prompt.tokens), [-1] * len(prompt.tokens)
        for leaf_index, answer in enumerate(answers):
            tokens += loaded_model.chat_template.encode_continuation(answer)
            leaf_indices += [leaf_index] * (len(tokens) - len(leaf_indices))
        layout = TokenLayout(
            structure, dict(enumerate(prompt.spans)), prompt.tokens, loaded_model.head_shape
        )
        return cls(layout, tokens, np.array(leaf_indices))
