"""Head profiles: the attention heads of a model to steer, and their strengths."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ata_integrations.errors import DataError, ProfileError
from ata_integrations.utils.files import read_text, write_atomically

SHIPPED_DIRECTORY = Path(__file__).with_name("profiles")
MAX_FILE_MEGABYTES = 8
MAGNITUDE_RTOL, MAGNITUDE_ATOL = 0.01, 1e-7
"""Above bfloat16's relative rounding error (0.4%) and float16's subnormal spacing (6e-8)."""


@dataclass(frozen=True)
class WeightSignature:
    """Identifies the weights of a model. Only ``value_digest`` depends on the dtype."""

    fingerprint: str
    """A hash of sign bits sampled from every tensor."""
    magnitudes: tuple[float, ...]
    """The mean absolute value of each tensor's sample, up to rounding."""
    embedding_fingerprint: str
    """A hash of sign bits of the input embeddings: the fingerprint of format 1."""
    value_digest: str
    """A hash of the exact sampled values."""


class Head(BaseModel):
    """One attention head, scored by how often it attends to the active sub-task."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    layer: NonNegativeInt
    head: NonNegativeInt
    score: float
    strength: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The learned α, if the profile has learned strengths."""


class SelfCheck(BaseModel):
    """Counts of correctly answered sub-tasks on held-out prompts."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    subtasks: int
    right_without_heads: int
    right_with_heads: int
    helps: bool


class HeadProfile(BaseModel):
    """The heads of one model in descending order of score. ``ata calibrate`` creates it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1, 2] = 2
    model: str
    fingerprint: str
    """Identifies all weights in format 2, and only the input embeddings in format 1."""
    magnitudes: tuple[float, ...] | None = Field(default=None, repr=False)
    """See ``WeightSignature.magnitudes``. Absent in format 1."""
    heads: tuple[Head, ...]
    check: SelfCheck | None = None

    @property
    def helps(self) -> bool:
        """Whether head steering improved the self-check; ``"auto"`` steers heads only if so."""
        return bool(self.check and self.check.helps)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a profile of any supported format from a JSON file."""
        try:
            return cls.model_validate_json(read_text(Path(path), MAX_FILE_MEGABYTES))
        except DataError as error:
            raise ProfileError(f"The head profile cannot be used. {error}") from error
        except ValidationError as error:
            raise ProfileError(
                f"The head profile {path} is corrupt, or was written by a newer release. "
                f"`ata calibrate` creates a new one.\n{error}"
            ) from error

    @classmethod
    def find(cls, signature: WeightSignature) -> Self | None:
        """Return the user's profile for ``signature``, else the shipped one, else ``None``."""
        paths = (
            get_profile_path(signature.fingerprint),
            get_profile_path(signature.embedding_fingerprint),
            SHIPPED_DIRECTORY / f"{signature.fingerprint}.json",
        )
        profiles = (cls.load(path) for path in paths if os.path.exists(path))
        return next((profile for profile in profiles if profile.is_valid_for(signature)), None)

    def is_valid_for(self, signature: WeightSignature) -> bool:
        """Whether the weights identified by this profile match ``signature``."""
        if self.format == 1:
            return self.fingerprint == signature.embedding_fingerprint
        magnitudes = self.magnitudes or signature.magnitudes
        return (
            self.fingerprint == signature.fingerprint
            and len(magnitudes) == len(signature.magnitudes)
            and all(
                math.isclose(expected, actual, rel_tol=MAGNITUDE_RTOL, abs_tol=MAGNITUDE_ATOL)
                for expected, actual in zip(magnitudes, signature.magnitudes, strict=True)
            )
        )

    def migrate_format(self, signature: WeightSignature) -> Self:
        """Return a format 2 copy that is valid only for the weights of ``signature``."""
        if not self.is_valid_for(signature):
            raise ProfileError(f"The head profile was made for other weights ({self.model}).")
        identity = {"fingerprint": signature.fingerprint, "magnitudes": signature.magnitudes}
        return self.model_copy(update={"format": 2, **identity})

    def save(self, path: str | Path | None = None) -> Path:
        """Write the profile to ``path``; by default, to the user's profile directory."""
        output_path = Path(path) if path else get_profile_path(self.fingerprint)
        try:
            write_atomically(output_path, self.model_dump_json(exclude_none=True) + "\n")
        except OSError as error:
            raise ProfileError(
                f"Cannot write the head profile {output_path}: {error.strerror}. "
                "The environment variable ATA_HOME sets the directory for profiles."
            ) from error
        return output_path


def get_profile_path(fingerprint: str) -> Path:
    """Return the path for ``fingerprint`` in the user's profile directory."""
    data_directory = os.environ.get("ATA_HOME") or user_data_path("ata-integrations")
    return Path(data_directory, "profiles", f"{fingerprint}.json").expanduser()


def migrate_profile_file(signature: WeightSignature, path: str | Path | None) -> HeadProfile:
    """Rewrite the profile at ``path``, by default the user's stored one, in format 2."""
    if path is not None:
        profile = HeadProfile.load(path).migrate_format(signature)
        profile.save(path)
        return profile
    if (stored_profile := HeadProfile.find(signature)) is None:
        raise ProfileError("No head profile is stored for this model; `ata calibrate` creates one.")
    profile = stored_profile.migrate_format(signature)
    if stored_profile.format == 1:
        profile.save()
        # Otherwise the format 1 file would still match every model with the same embeddings.
        get_profile_path(signature.embedding_fingerprint).unlink(missing_ok=True)
    return profile
