"""The steerer of each generation, from the plan, the settings and the head profile."""

from collections.abc import Callable
from dataclasses import dataclass

from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.engine.chat_template import Prompt
from ata_integrations.execution.generation import Generation
from ata_integrations.planning.plan import Plan
from ata_integrations.steering import masks
from ata_integrations.steering.paper import PaperSteerer
from ata_integrations.steering.profile import HeadProfile
from ata_integrations.steering.sequential import SequentialConfig, SequentialSteerer
from ata_integrations.steering.steerer import Steerer, TokenLayout

type CreateSteerer = Callable[[TokenLayout], Steerer]
type WrapSteerer = Callable[[Steerer, TokenLayout], Steerer]


@dataclass(frozen=True)
class SteererFactory:
    """Creates the steerers of one request."""

    model: LoadedModel
    plan: Plan
    profile: HeadProfile | None
    create_custom: CreateSteerer | None = None
    wrap_steerer: WrapSteerer | None = None

    def create_steerer(self, generation: Generation, prompt: Prompt) -> Steerer:
        """Return the steerer for ``generation``, whose rendered request is ``prompt``."""
        spans = dict(zip(generation.step_ranges, prompt.spans, strict=False))
        layout = TokenLayout(self.plan.structure, spans, prompt.tokens, self.model.head_shape)
        if self.create_custom:
            return self.create_custom(layout)
        steerer = self._create_default(generation, layout)
        return self.wrap_steerer(steerer, layout) if self.wrap_steerer and spans else steerer

    def _create_default(self, generation: Generation, layout: TokenLayout) -> Steerer:
        plan, profile, request = self.plan, self.profile, generation.request
        settings, structure = request.steering, plan.structure
        if plan.mode == "off" or len(layout.spans) < 2 or self.model.fallback_reason:
            return Steerer()
        order = list(generation.step_indices) if generation.is_ordered else []
        strengths, tracked_heads = None, masks.NO_HEADS
        if profile and (profile.helps or settings.requires_profile):
            strengths = masks.get_head_strengths(profile, settings, structure, layout.head_shape)
            if plan.mode == "paper":
                heads = masks.get_best_heads(profile, masks.get_head_count(settings, structure))
                return PaperSteerer(layout, strengths, heads)
            tracked_heads = masks.get_best_heads(profile, masks.DEFAULT_HEAD_COUNT)
        is_mixed = structure.binding or structure.is_constrained or request.response_schema
        if is_mixed or len(order) < 2:
            strengths = None
        if not (tracked_heads or generation.masked_indices):
            return Steerer()
        config = SequentialConfig(
            order=order,
            skipped_subtasks=list(generation.masked_indices),
            alpha=settings.alpha,
            strengths=strengths,
            tracked_heads=tracked_heads,
        )
        return SequentialSteerer(layout, config)
