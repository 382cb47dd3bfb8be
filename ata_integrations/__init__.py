"""Structure-aware attention steering for multi-part prompts.

The names here import neither torch nor a framework. The model classes are in
``ata_integrations.langchain`` and ``ata_integrations.llama_index``.
"""

from ata_integrations.errors import ATAError
from ata_integrations.model import LocalModel
from ata_integrations.steering.profile import HeadProfile
from ata_integrations.steering.settings import Steering
from ata_integrations.structure import Structure, SubTask

__all__ = ["ATAError", "HeadProfile", "LocalModel", "Steering", "Structure", "SubTask"]
