"""The `Steering` settings of a request."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from ata_integrations.steering.profile import HeadProfile

Mode = Literal["auto", "sequential", "concurrent", "paper", "off"]


class Steering(BaseModel):
    """Steering settings. A mode name is accepted wherever a ``Steering`` is."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Mode = "auto"
    alpha: float = Field(default=math.log(100), ge=0, le=100)
    """The bias that a mask subtracts from attention logits."""
    heads: PositiveInt | None = None
    """The number of top-ranked heads to steer. Defaults to the heads with a learned strength if
    the profile has any, else to the paper's 20 (50 for a branch)."""
    profile: HeadProfile | None = None
    """A profile or its path. Defaults to the profile stored for the model."""

    @property
    def requires_profile(self) -> bool:
        """Whether ``mode`` fails without a head profile."""
        return self.mode in ("sequential", "paper")

    @model_validator(mode="before")
    @classmethod
    def _parse_mode_name(cls, value: Any) -> Any:
        return {"mode": value} if isinstance(value, str) else value

    @field_validator("profile", mode="before")
    @classmethod
    def _load_profile_path(cls, value: Any) -> Any:
        return HeadProfile.load(value) if isinstance(value, str | Path) else value
