"""Finding and describing the structure of a prompt. Importing this does not import torch."""

from ata_integrations.structure.identifier import identify
from ata_integrations.structure.prompted import (
    build_identification_prompt,
    build_identification_schema,
    identify_by_prompt,
    parse_identification,
)
from ata_integrations.structure.tree import (
    Group,
    Kind,
    Node,
    Span,
    Step,
    Structure,
    SubTask,
    get_leaves,
)

__all__ = [
    "Group",
    "Kind",
    "Node",
    "Span",
    "Step",
    "Structure",
    "SubTask",
    "build_identification_prompt",
    "build_identification_schema",
    "get_leaves",
    "identify",
    "identify_by_prompt",
    "parse_identification",
]
