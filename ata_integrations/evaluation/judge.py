"""Yes/no questions about a reply, answered by any LangChain model."""

import hashlib
import re
from typing import TYPE_CHECKING

from ata_integrations.errors import GenerationError, RequestError
from ata_integrations.evaluation.cases import Case, Outcome

if TYPE_CHECKING:
    from langchain_core.language_models import BaseLanguageModel

_PROMPT = """\
A model was given an instruction and wrote a reply. You are to settle one question about the reply.

<instruction>
{instruction}
</instruction>

<reply>
{reply}
</reply>

Question: {question}

Give your reason in a sentence or two. End with a line that reads "Verdict: yes" or "Verdict: no".\
"""
_TAG_START = re.compile(r"<(?=/?(?:instruction|reply)>)", re.IGNORECASE)
_VERDICT = re.compile(r"(?:\A|verdict)\W*(yes|no)\b", re.IGNORECASE)


def has_judged_checks(case: Case) -> bool:
    """Whether scoring `case` requires a judge."""
    return any(check.kind == "judged" for check in case.checks)


def get_judge_id(judge: "BaseLanguageModel") -> str:
    """Return an identifier of `judge` and its settings, under which verdicts are stored."""
    model_names = [getattr(judge, field, None) for field in ("model", "model_name", "model_id")]
    settings = repr((model_names, sorted(judge._identifying_params.items())))
    return f"{type(judge).__name__}-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"


def load_judge(name: str) -> "BaseLanguageModel":
    """Load `"ata:MODEL"` as a local model, or `"provider:model"` through LangChain."""
    if name.startswith("ata:"):
        from ata_integrations.langchain import ChatATA

        model = name.removeprefix("ata:")
        return ChatATA(model=model, steering="off", temperature=0, max_tokens=256)
    try:
        from langchain.chat_models import init_chat_model

        return init_chat_model(name)
    except ModuleNotFoundError as error:
        raise RequestError(f"Judge {name!r} requires `pip install langchain`: {error}.") from error
    except Exception as error:
        raise RequestError(f"Cannot load judge {name!r}: {error}") from error


def judge_reply(judge: "BaseLanguageModel", case: Case, reply: str) -> tuple[Outcome, ...]:
    """Return a verdict per judged check. A check is `wrong` unless its dependencies are `right`."""
    checks = [check for check in case.checks if check.kind == "judged"]
    instruction, reply = (_TAG_START.sub("&lt;", text) for text in (case.prompt, reply))
    verdicts = [
        _request_verdict(judge, _PROMPT.format(instruction=instruction, reply=reply, question=q))
        for q in (check.task for check in checks)
    ]
    return tuple(
        verdict
        if all(verdicts[index] == "right" for index in check.arguments.get("needs", ()))
        else "wrong"
        for check, verdict in zip(checks, verdicts, strict=True)
    )


def _request_verdict(judge: "BaseLanguageModel", prompt: str) -> Outcome:
    """A response without a verdict counts as `omitted`."""
    try:
        response = judge.invoke(prompt)
    except Exception as error:
        raise GenerationError(f"The judge failed: {error}") from error
    if not (verdicts := _VERDICT.findall(response if isinstance(response, str) else response.text)):
        return "omitted"
    return "right" if verdicts[-1].lower() == "yes" else "wrong"
