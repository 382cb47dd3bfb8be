"""Generated multi-task prompts with known answers, so calibration needs no external dataset."""

import random
import re
from dataclasses import dataclass

from ata_integrations.structure import Group, Span, Structure, SubTask

_LOCATIONS = [
    "bakery",
    "library",
    "harbour office",
    "museum",
    "workshop",
    "nursery",
    "depot",
    "farm",
]
_OBJECTS = ["baskets", "lamps", "crates", "maps", "chairs", "jars", "ropes", "tickets", "tiles"]
_VALUES_BY_TEMPLATE = {
    "The door of the {location} is {}.|What colour is the door of the {location}?": (
        "green purple orange yellow black white"
    ),
    "The {location} is closed on {}.|On which day is the {location} closed?": (
        "Monday Tuesday Wednesday Thursday Friday Sunday"
    ),
    "The {location} buys from {}.|From which country does the {location} buy?": (
        "Peru Norway Kenya Japan Canada Egypt"
    ),
    "The roof of the {location} is made of {}.|What is the roof of the {location} made of?": (
        "slate copper straw glass tin clay"
    ),
}
_INTRODUCTIONS = ["Please answer all of these.", "I have a few questions.", "Go through this list:"]
_LABEL_FORMATS = ["{}.", "{})", "Q{}:"]


@dataclass(frozen=True)
class Item:
    """A question with its context, a reference answer, and the keyword of a correct answer."""

    question: str
    context: str
    answer: str
    keyword: str

    def is_answered_by(self, text: str) -> bool:
        return re.search(rf"\b{self.keyword}\b", text, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Sample:
    """A prompt of independent items."""

    structure: Structure
    items: list[Item]

    def get_ideal_answers(self) -> list[str]:
        """Return the segments of the reference reply, one per item."""
        labels = [leaf.label for leaf in self.structure.leaves()]
        if not labels[0]:
            return [" " * bool(index) + item.answer for index, item in enumerate(self.items)]
        return self.add_labels([item.answer for item in self.items])

    def add_labels(self, answers: list[str]) -> list[str]:
        """Format ``answers`` as the segments of one reply, each with its label."""
        labels = [leaf.label.text + " " if leaf.label else "" for leaf in self.structure.leaves()]
        pairs = enumerate(zip(labels, answers, strict=True))
        return ["\n\n" * bool(index) + label + answer for index, (label, answer) in pairs]


def generate_samples(count: int, seed: int) -> list[Sample]:
    """Generate arithmetic and lookup prompts of 3 or 4 sub-tasks; every third has no labels."""
    rng = random.Random(seed)
    samples = []
    for index in range(count):
        create_item = _create_arithmetic_item if index % 2 else _create_lookup_item
        locations = rng.sample(_LOCATIONS, rng.choice([3, 4]))
        templates = rng.sample(sorted(_VALUES_BY_TEMPLATE), len(locations))
        items = [
            create_item(rng, location, template)
            for location, template in zip(locations, templates, strict=True)
        ]
        label_format = None if index % 3 == 2 else rng.choice(_LABEL_FORMATS)
        samples.append(Sample(_build_structure(rng, items, label_format), items))
    return samples


def _create_lookup_item(rng: random.Random, location: str, template: str) -> Item:
    statement, question = template.split("|")
    keyword, distractor = rng.sample(_VALUES_BY_TEMPLATE[template].split(), 2)
    other_location = rng.choice([name for name in _LOCATIONS if name != location])
    statements = [
        statement.format(keyword, location=location),
        statement.format(distractor, location=other_location),
    ]
    return Item(
        question.format(location=location),
        " ".join(rng.sample(statements, 2)),
        statements[0],
        keyword,
    )


def _create_arithmetic_item(rng: random.Random, location: str, _: str) -> Item:
    objects, first, second = rng.choice(_OBJECTS), rng.randint(41, 95), rng.randint(3, 19)
    sentence, operator, result = rng.choice(
        [
            (f"Then {second} more arrived.", "+", first + second),
            (f"Then {second} of them were sold.", "-", first - second),
            (f"That is {second} more than it has now.", "-", first - second),
            (f"That is {second} fewer than it has now.", "+", first + second),
        ]
    )
    question = (
        f"The {location} had {first} {objects}. {sentence} How many {objects} does it have now?"
    )
    answer = f"The {location} now has {first} {operator} {second} = {result} {objects}."
    return Item(question, "", answer, str(result))


def _build_structure(rng: random.Random, items: list[Item], label_format: str | None) -> Structure:
    context = " ".join(item.context for item in rng.sample(items, len(items))).strip()
    text = f"{context}\n\n{rng.choice(_INTRODUCTIONS)}".lstrip()
    leaves = []
    for number, item in enumerate(items, 1):
        text += "\n" if label_format else " "
        label_span = None
        if label_format:
            label_text = label_format.format(number)
            label_span = Span(text=label_text, start=len(text), end=len(text) + len(label_text))
            text += label_text + " "
        start, text = len(text), text + item.question
        leaves.append(SubTask.from_range(text, start, len(text), label=label_span))
    root = Group(kind="parallel", children=tuple(leaves), independent=True)
    return Structure(text=text, root=root)
