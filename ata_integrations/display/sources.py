"""What `compare` accepts, as one interface. A framework is imported only for its own objects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ata_integrations.errors import RequestError
from ata_integrations.execution.backend import Model
from ata_integrations.execution.driver import run_program
from ata_integrations.model import LocalModel
from ata_integrations.protocol.outputs import Answer


@dataclass(frozen=True)
class AnswerSource:
    """A model, and a function that answers one prompt with it under a call's settings."""

    model: Model
    generate_answer: Callable[..., Answer]


def create_source(llm: Any, prompt: Any) -> AnswerSource:
    """Return the source for a model of either framework, a bound model or a chain."""
    if hasattr(llm, "invoke") and not isinstance(llm, LocalModel):
        return _create_chain_source(llm, prompt)
    model = llm
    if not isinstance(llm, LocalModel):
        if not hasattr(llm, "stream_chat"):
            raise RequestError(f"llm must be a model or a chain, got {type(llm).__name__}.")
        from ata_integrations.llama_index.backend import adapt_model

        model = adapt_model(llm)
    if hasattr(prompt, "to_messages"):
        prompt = prompt.to_messages()
    messages = prompt if isinstance(prompt, str) else list(map(_convert_message, prompt))

    def generate_answer(**settings: Any) -> Answer:
        return run_program(model.answer_request(model.build_request(messages, **settings)))

    return AnswerSource(model, generate_answer)


def _convert_message(message: Any) -> Any:
    if isinstance(message, tuple | str) or hasattr(message, "content_blocks"):
        from ata_integrations.langchain import messages

        return messages.convert_message(messages.convert_input_to_messages([message])[0])
    if hasattr(message, "blocks"):
        from ata_integrations.llama_index.messages import convert_message

        return convert_message(message)
    return message


def _create_chain_source(runnable: Any, chain_input: Any) -> AnswerSource:
    """Run the steps before the last model once, and omit those after it, such as a parser."""
    from langchain_core.language_models import BaseChatModel

    from ata_integrations.langchain.backend import adapt_model, unwrap_model
    from ata_integrations.langchain.chain import ATAChain, create_ata_chain
    from ata_integrations.langchain.chain_input import get_first_step
    from ata_integrations.langchain.messages import convert_message_to_answer

    steps = list(getattr(unwrap_model(runnable)[0], "steps", [runnable]))
    while steps and not isinstance(get_first_step(steps[-1]), BaseChatModel | ATAChain):
        steps.pop()
    if not steps:
        raise RequestError(f"This {type(runnable).__name__} has no chat model among its steps.")
    *earlier_steps, chain = steps
    for step in earlier_steps:
        chain_input = step.invoke(chain_input)
    if not isinstance(get_first_step(chain), ATAChain):
        chain = create_ata_chain(chain)
    return AnswerSource(
        adapt_model(get_first_step(chain).llm),
        lambda **settings: convert_message_to_answer(chain.invoke(chain_input, **settings)),
    )
