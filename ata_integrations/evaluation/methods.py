"""The named methods that an evaluation compares."""

from collections.abc import Callable, Iterable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ata_integrations.errors import RequestError
from ata_integrations.evaluation import plans, prompting
from ata_integrations.evaluation.cases import Case
from ata_integrations.evaluation.client import EvaluationClient
from ata_integrations.evaluation.results import PLAN
from ata_integrations.evaluation.suites import identification
from ata_integrations.steering.profile import HeadProfile
from ata_integrations.steering.settings import Steering

DIRECT = "direct"
MODES = ("auto", "sequential", "concurrent", "paper")
PROMPTING_METHODS: dict[str, Callable[[EvaluationClient], str]] = {
    DIRECT: EvaluationClient.generate_text,
    "cot": prompting.run_chain_of_thought,
    "decomposition": prompting.run_decomposition,
    "think-execute": prompting.run_think_execute,
    "self-correction": prompting.run_self_correction,
}
ABLATIONS = (
    "no-structure",
    "no-mutual-mask",
    "no-dynamic-mask",
    "no-active-control",
    "misguided",
    "random",
    "partial-structure",
)
TRACKERS = ("track-sequential", "track-paper")
BASELINES = (*PROMPTING_METHODS, "sample-attention", "pasta")
ANSWER_METHODS = (*BASELINES, *MODES, *ABLATIONS, *TRACKERS)
"""The methods for suites without tools, retrieval or identification."""
PIPELINES = ("retrieval-chain", "planner", "planner-off", "sub-question", "sub-question-llm")
IDENTIFIERS = ("identify-auto", "identify-rules")
MODEL_FREE_METHODS = (*IDENTIFIERS, PLAN)
GROUPS = {
    "baselines": BASELINES,
    "ablations": ("paper", *ABLATIONS),
    "trackers": TRACKERS,
    "pipelines": PIPELINES,
    "identifiers": IDENTIFIERS,
}
_FAMILY_METHODS = {
    "tools": (DIRECT, *MODES),
    "retrieval": (DIRECT, "auto", *PIPELINES),
    "identification": (*IDENTIFIERS, "identify-prompt"),
}
_NAMES = (*ANSWER_METHODS, PLAN, *PIPELINES, *_FAMILY_METHODS["identification"])
_STEERED_METHODS = ("pasta", *MODES, *ABLATIONS, *TRACKERS, "retrieval-chain", "planner")


class Method(BaseModel):
    """A method and its options, written `name:option=value:…`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    label: str
    name: str
    alpha: float | None = None
    heads: int | None = None
    structure: Literal["found", "true"] = "found"
    """`true` passes `Case.structure` instead of running identification."""
    profile: str | None = None
    """The path of a head profile, or `none` to ignore the model's profile."""
    tag: str = ""
    """An arbitrary string. Results with different tags are stored separately."""

    @classmethod
    def from_label(cls, label: str) -> Self:
        """Parse a label such as `"paper:alpha=2.3:heads=50"`."""
        name, *option_texts = label.split(":")
        if name not in _NAMES:
            valid_names = ", ".join((*_NAMES, *GROUPS))
            raise RequestError(f"There is no method {name!r}. Methods: {valid_names}.")
        options = dict(text.partition("=")[::2] for text in option_texts)
        if name not in _STEERED_METHODS and set(options) - {"tag"}:
            raise RequestError(f"Method {name} takes no option except tag.")
        try:
            method = cls.model_validate({**options, "label": label, "name": name})
            method.build_steering(None)
        except ValidationError as error:
            detail = error.errors()[0]
            raise RequestError(
                f"In method {label!r}, {detail['loc'][0]}: {detail['msg']}. "
                "The options are alpha, heads, structure, profile and tag."
            ) from None
        if method.profile == "none" and method.is_profile_required:
            raise RequestError(f"Method {name} requires a head profile; got profile=none.")
        return method

    @property
    def mode(self) -> str:
        """The steering mode. Ablations and `pasta` derive from `paper`."""
        name = "auto" if self.name in PIPELINES else self.name.removeprefix("track-")
        return name if name in MODES else "paper"

    @property
    def is_steered(self) -> bool:
        """Whether its replies depend on the steering settings."""
        return self.name in _STEERED_METHODS

    @property
    def is_profile_required(self) -> bool:
        """Whether it cannot run without a head profile."""
        return self.is_steered and self.mode not in ("auto", "concurrent")

    def build_steering(self, stored_profile: HeadProfile | None) -> Steering:
        """Return the steering settings; the `profile` option overrides `stored_profile`."""
        profile: HeadProfile | str | None = self.profile or stored_profile
        if profile == "none":
            no_heads = {"heads": (), "check": None}
            profile = stored_profile and stored_profile.model_copy(update=no_heads)
        options = self.model_dump(include={"alpha", "heads"}, exclude_none=True)
        return Steering.model_validate({"mode": self.mode, "profile": profile} | options)

    def can_answer(self, case: Case) -> bool:
        """Whether `case` is of a supported family and has the required ground truth."""
        if self.name not in _FAMILY_METHODS.get(case.family, (*ANSWER_METHODS, PLAN)):
            return False
        if self.name in TRACKERS:
            return bool(case.ideal)
        return self.structure == "found" or case.structure is not None

    def generate_reply(self, client: EvaluationClient, steering: Steering) -> str:
        """Return the reply to `client.case`."""
        match client.case.family:
            case "tools":
                from ata_integrations.evaluation import agent_loop  # Imports LangChain.

                return agent_loop.run_agent(client, steering if self.is_steered else None)
            case "identification":
                return identification.run_identifier(client, self.name.removeprefix("identify-"))
            case "retrieval":
                from ata_integrations.evaluation import pipelines  # Imports both frameworks.

                return pipelines.run_pipeline(client, self.name, steering)
        if self.name == PLAN:
            return plans.run_planner(client)
        if self.name in PROMPTING_METHODS:
            return PROMPTING_METHODS[self.name](client)
        structure = client.case.structure if self.structure == "true" else None
        if self.name in MODES:
            return client.generate_text(steering=steering, structure=structure)
        from ata_integrations.evaluation import steered  # Imports torch.

        if self.name in TRACKERS:
            return steered.run_tracker(client, steering)
        if self.name in ABLATIONS:
            return steered.run_ablation(client, self.name, steering, structure)
        if self.name == "pasta":
            return steered.run_static_emphasis(client, steering)
        return steered.run_sparse_attention(client)


def parse_methods(labels: Iterable[str]) -> list[Method]:
    """Parse `labels`, expanding group names and removing duplicates."""
    expanded_labels = (member for label in labels for member in GROUPS.get(label, (label,)))
    return [Method.from_label(label) for label in dict.fromkeys(expanded_labels)]


def get_default_methods(cases: Iterable[Case]) -> list[str]:
    """Return `identifiers` for identification cases, and `direct` and `auto` for all others."""
    return [
        label
        for is_identification in sorted({case.family == "identification" for case in cases})
        for label in (IDENTIFIERS if is_identification else (DIRECT, "auto"))
    ]
