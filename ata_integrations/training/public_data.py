"""Public prompts for training and tuning, read from a data directory.

``labels.jsonl`` holds model-made labels as row ids and character offsets, without the text.
"""

import json
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Literal

from ata_integrations.structure.annotations import JOINT_HEADER
from ata_integrations.utils.row_reader import read_dataset_rows

type Split = Literal["train", "tune", "test"]

_SPLITS: dict[str, Split] = {"0": "test", "1": "test", "2": "tune", "3": "tune"}
_TEXT_FIELDS = {
    "real_prompts": "text",
    "real_labelled": "text",
    "structure": "text",
    "workbench": "query",
    "tool_steps": "request",
}


def load_labelled_prompts(data_directory: Path, split: Split) -> dict[str, str]:
    """Return the markup of each labelled prompt in ``split``, by row id."""
    texts = {
        row["id"]: row[text_field]
        for name, text_field in _TEXT_FIELDS.items()
        for row in read_dataset_rows(data_directory, name)
    }
    prompts = {}
    for line in (files(__package__) / "labels.jsonl").read_text(encoding="utf-8").splitlines():
        label = json.loads(line)
        if _SPLITS.get(sha256(label["id"].encode()).hexdigest()[0], "train") == split:
            markup = texts[label["id"]]
            for tag, start, end in reversed(label["spans"]):
                markup = f"{markup[:start]}<{tag}>{markup[start:end]}</{tag[0]}>{markup[end:]}"
            prompts[label["id"]] = JOINT_HEADER * label.get("joint", False) + markup
    return prompts
