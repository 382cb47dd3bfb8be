"""The paper's prompting baselines, which use no steering."""

from ata_integrations.evaluation.attribution import strip_label
from ata_integrations.evaluation.cases import Case
from ata_integrations.evaluation.client import EvaluationClient
from ata_integrations.protocol.request import Message

EXTRA_TOKEN_COUNT = 200
"""The token limit of a plan, and the addition to `Case.budget` for reasoning."""
MAX_STEP_COUNT = 6


def run_chain_of_thought(client: EvaluationClient) -> str:
    """Ask for step-by-step reasoning and the answers in one request."""
    instruction = "Think it through step by step, then give your answers."
    return _generate_final_reply(client, _append_instruction(client.case, instruction))


def run_decomposition(client: EvaluationClient) -> str:
    """Ask for a list of sub-tasks, then for one answer per turn."""
    messages = _append_instruction(
        client.case,
        "Do not answer yet. List the sub-tasks that this request needs, one on each line.",
    )
    plan = client.generate_text(messages, max_tokens=EXTRA_TOKEN_COUNT)
    lines = [line.strip() for line in plan.splitlines() if line.strip()]
    list_items = [item for line in lines if (item := strip_label(line)) != line and item]
    steps = list(dict.fromkeys(list_items or lines))[:MAX_STEP_COUNT] or ["the whole request"]
    replies, is_truncated = [plan], False
    for step in steps:
        messages = _append_turn(messages, replies[-1], f"Now carry out this sub-task: {step}")
        replies.append(client.generate_text(messages))
        is_truncated |= client.is_truncated
    client.is_truncated = is_truncated
    return "\n\n".join(replies[1:])


def run_think_execute(client: EvaluationClient) -> str:
    """Ask for a plan, then for the whole reply."""
    instruction = "Do not answer yet. Write a short plan for how to answer this."
    messages = _append_instruction(client.case, instruction)
    plan = client.generate_text(messages, max_tokens=EXTRA_TOKEN_COUNT)
    messages = _append_turn(messages, plan, "Now follow your plan and answer my request in full.")
    return _generate_final_reply(client, messages)


def run_self_correction(client: EvaluationClient) -> str:
    """Ask for a review and rewrite of the direct reply."""
    instruction = (
        "Check that answer for mistakes, for parts left out and for parts that I did not ask "
        "for. Then write the complete, corrected answer."
    )
    messages = _append_turn(list(client.case.messages), client.get_direct_reply(), instruction)
    return _generate_final_reply(client, messages)


def _generate_final_reply(client: EvaluationClient, messages: list[Message]) -> str:
    return client.generate_text(messages, max_tokens=client.case.budget + EXTRA_TOKEN_COUNT)


def _append_instruction(case: Case, instruction: str) -> list[Message]:
    return [*case.history, Message(role="user", content=f"{case.prompt}\n\n{instruction}")]


def _append_turn(messages: list[Message], assistant_text: str, user_text: str) -> list[Message]:
    assistant_message = Message(role="assistant", content=assistant_text)
    return [*messages, assistant_message, Message(role="user", content=user_text)]
