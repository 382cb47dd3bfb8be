"""Conditions for generated branches."""

from random import Random

from ata_integrations.evaluation.cases import Split
from ata_integrations.evaluation.suites.arithmetic import generate_comparison
from ata_integrations.evaluation.suites.records import Record

MENTION_CONDITIONS: dict[Split, tuple[str, ...]] = {
    "tune": ("the passage mentions {}", 'the text contains the word "{}"'),
    "test": ('the word "{}" appears in the text', "the text says anything about {}"),
}
_SENTIMENT_CONDITIONS: dict[Split, tuple[str, str]] = {
    "tune": ("the review is negative", "the review is positive"),
    "test": ("the customer was unhappy", "the customer enjoyed the visit"),
}
# Each entry: a template, the values that make it true, and the values that make it false.
_KNOWLEDGE_CONDITIONS: dict[Split, tuple[tuple[str, str, str], ...]] = {
    "tune": (
        ("{} is a fruit", "a mango, a pear, a cherry", "a carrot, a potato, an onion"),
        ("{} is in Europe", "Spain, Poland, Italy", "Brazil, Japan, Kenya"),
        ("{} is an even number", "14, 8, 20", "7, 15, 19"),
    ),
    "test": (
        ("{} can fly", "an eagle, a sparrow, a bee", "a cow, a shark, a horse"),
        ("{} is a metal", "copper, iron, zinc", "wood, glass, cotton"),
        ("{} is more than a dozen", "17, 20, 15", "5, 9, 7"),
        ('"{}" is a French word', "bonjour, merci, fromage", "window, Thursday, bread"),
    ),
}


def generate_record_conditions(
    random: Random, split: Split, record: Record, arm_count: int, selected_arm: int
) -> tuple[str, ...]:
    """Return a condition on `record` for each arm but the last; only `selected_arm`'s is true.

    The conditions use the last fact, which no arm asks for.
    """
    fact = record.facts[-1]
    truths = [arm == selected_arm for arm in range(arm_count - 1)]
    if record.is_positive is not None and arm_count == 2 and random.random() < 0.6:
        return (_SENTIMENT_CONDITIONS[split][record.is_positive == truths[0]],)
    if fact.value.isdigit() and arm_count == 2:
        comparison = generate_comparison(random, split, int(fact.value), truths[0])
        return (fact.condition.format(v=comparison),)
    values = (
        fact.value if is_true else fact.distractors[arm] for arm, is_true in enumerate(truths)
    )
    if fact.value.isdigit() or random.random() < 0.65:
        return tuple(fact.condition.format(v=value) for value in values)
    return tuple(map(random.choice(MENTION_CONDITIONS[split]).format, values))


def generate_knowledge_conditions(
    random: Random, split: Split, arm_count: int, selected_arm: int
) -> tuple[str, ...]:
    """Return a common-knowledge condition for each arm but the last."""
    entries = random.sample(_KNOWLEDGE_CONDITIONS[split], arm_count - 1)
    return tuple(
        template.format(random.choice((true if arm == selected_arm else false).split(", ")))
        for arm, (template, true, false) in enumerate(entries)
    )
