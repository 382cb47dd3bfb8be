"""The input of a chain as messages, and what a planner receives of it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import BaseMessage, HumanMessage, get_buffer_string
from langchain_core.prompts import BasePromptTemplate, MessagesPlaceholder
from langchain_core.runnables import Runnable, RunnableLambda

from ata_integrations.errors import RequestError
from ata_integrations.langchain.identifier import StructureIdentifier
from ata_integrations.langchain.messages import (
    convert_input_to_messages,
    find_last_user_index,
    get_last_user_text,
)

QUESTION_VARIABLES = ("question", "input", "query")
CONTEXT_VARIABLE = "context"
PASSAGES_MARKER = "<retrieved passages>"
"""The value of `CONTEXT_VARIABLE` until each sub-task's passages replace it."""
_WRAPPED_ATTRIBUTES = ("bound", "first", "default", "runnable")


@dataclass(frozen=True)
class Conversation:
    """The messages of one call."""

    messages: list[BaseMessage]
    instruction: str | None = None
    """The user's text within the last user message, if a template surrounds it."""

    @property
    def question(self) -> str:
        """The user's latest text."""
        return get_last_user_text(self.messages) if self.instruction is None else self.instruction

    def replace_question(self, text: str) -> Conversation:
        """Return the conversation with ``text`` as the question."""
        index, messages = find_last_user_index(self.messages) or 0, list(self.messages)
        content = replace_last(get_last_user_text(messages), self.question, text)
        messages[index] = HumanMessage(content, name=messages[index].name)
        return Conversation(messages, None if self.instruction is None else text)


def replace_last(text: str, old: str, new: str) -> str:
    """Replace the last occurrence of ``old``, which is in ``text``."""
    start = text.rindex(old)
    return text[:start] + new + text[start + len(old) :]


def get_first_step(runnable: Any) -> Any:
    """Return the runnable that receives the input of a binding, a sequence or another wrapper."""
    names = (name for name in _WRAPPED_ATTRIBUTES if name in getattr(runnable, "__dict__", ()))
    name = next(names, None)
    return runnable if name is None else get_first_step(getattr(runnable, name))


def validate_prompt(prompt: Any, *, has_retriever: bool) -> None:
    """Raise `RequestError` unless ``prompt`` is a template that the chain can fill."""
    if not isinstance(prompt, BasePromptTemplate):
        raise RequestError(f"prompt must be a prompt template, got {type(prompt).__name__}.")
    names = prompt.input_variables
    if has_retriever and not (CONTEXT_VARIABLE in names and _find_question_variable(prompt, True)):
        raise RequestError(
            f"With a retriever, prompt needs the variable {CONTEXT_VARIABLE!r} and one for the "
            f"question ({', '.join(QUESTION_VARIABLES)}); it has {names}."
        )


def build_conversation(
    chain_input: Any, prompt: BasePromptTemplate | None, *, has_retriever: bool
) -> Conversation:
    """Convert a string, messages or a dict, and format them with any ``prompt``."""
    if isinstance(chain_input, Mapping) and (prompt is None or set(chain_input) == {"messages"}):
        if "messages" not in chain_input:
            raise RequestError(
                f"A dict input needs prompt= or the key 'messages', got {list(chain_input)}."
            )
        chain_input = chain_input["messages"]
    if prompt is None:
        return Conversation(convert_input_to_messages(chain_input))
    history: list[BaseMessage] = []
    if isinstance(chain_input, Mapping):
        variables = dict(chain_input)
    else:
        variables, history = _fill_variables(prompt, convert_input_to_messages(chain_input))
    if has_retriever:
        variables[CONTEXT_VARIABLE] = PASSAGES_MARKER
    if missing := [name for name in prompt.input_variables if name not in variables]:
        raise RequestError(f"The input lacks the prompt's variables {missing}.")
    messages = prompt.format_prompt(**variables).to_messages()
    index = find_last_user_index(messages) or 0
    messages[index:index] = history
    question = variables.get(_find_question_variable(prompt, has_retriever) or "")
    if isinstance(question, str) and question in get_last_user_text(messages):
        return Conversation(messages, question)
    if has_retriever:
        raise RequestError("The question must be a string in the prompt's last user message.")
    return Conversation(messages)


def build_planner_input(planner: Runnable, conversation: Conversation) -> Any:
    """Return the turns up to the question in the form that ``planner`` takes, or the question."""
    first_step, question = get_first_step(planner), conversation.question
    if isinstance(first_step, StructureIdentifier) and conversation.instruction is None:
        return conversation.messages  # With the data spans of the last user message.
    messages = [
        message.model_copy(update={"content": message.text.replace(PASSAGES_MARKER, "")})
        if PASSAGES_MARKER in message.text
        else message
        for message in conversation.messages[: find_last_user_index(conversation.messages)]
    ]
    messages.append(HumanMessage(question))
    if isinstance(first_step, BasePromptTemplate):
        variables, history = _fill_variables(first_step, messages)
        if history:
            transcript = f"Conversation so far:\n{get_buffer_string(history)}"
            variables = dict.fromkeys(variables, f"{transcript}\n\nLatest request:\n{question}")
        return variables
    if isinstance(first_step, RunnableLambda):
        function = getattr(first_step, "func", None) or first_step.afunc
        return messages if _has_messages_parameter(function) else question
    return messages if isinstance(first_step, BaseLanguageModel | StructureIdentifier) else question


def _has_messages_parameter(function: Any) -> bool:
    try:
        return list(inspect.signature(function).parameters)[:1] == ["messages"]
    except ValueError:  # Some built-in functions have no signature.
        return False


def _find_question_variable(prompt: BasePromptTemplate, allow_any_name: bool) -> str | None:
    """A variable of another name may hold data, with the sub-tasks in the template itself."""
    excluded = (CONTEXT_VARIABLE, _find_placeholder(prompt))
    names = [name for name in prompt.input_variables if name not in excluded]
    default = names[0] if allow_any_name and len(names) == 1 else None
    return next((name for name in QUESTION_VARIABLES if name in names), default)


def _find_placeholder(prompt: BasePromptTemplate) -> str | None:
    parts = getattr(prompt, "messages", ())
    return next((p.variable_name for p in parts if isinstance(p, MessagesPlaceholder)), None)


def _fill_variables(
    prompt: BasePromptTemplate, messages: list[BaseMessage]
) -> tuple[dict[str, Any], list[BaseMessage]]:
    """Return the variables that ``messages`` fill, and the history that no variable holds."""
    name, placeholder = _find_question_variable(prompt, True), _find_placeholder(prompt)
    if name is None and placeholder:
        return {placeholder: messages}, []
    if name is None and prompt.input_variables == [CONTEXT_VARIABLE]:
        name = CONTEXT_VARIABLE
    if name is None or find_last_user_index(messages) != len(messages) - 1:
        raise RequestError(
            f"Cannot fill the prompt's variables {prompt.input_variables}: pass a dict, or a "
            "conversation that ends with a user message."
        )
    variables: dict[str, Any] = {name: get_last_user_text(messages)}
    if placeholder:
        return variables | {placeholder: messages[:-1]}, []
    return variables, messages[:-1]
