"""Generated word problems, and arithmetic steps on an earlier result."""

from collections.abc import Callable
from random import Random

from ata_integrations.evaluation.cases import Split
from ata_integrations.evaluation.numbers import extract_numbers
from ata_integrations.evaluation.suites.prompt_builder import Task
from ata_integrations.evaluation.suites.records import NAMES

type _Formula = Callable[[int, int, int], int]
# Each template is "problem|expression|answer sentence", with a in 41-90, b in 11-29 and c in 3-9.
_PROBLEMS: dict[Split, tuple[tuple[str, _Formula], ...]] = {
    "tune": (
        (
            "{name} had {a} stamps, gave away {b} and bought {c} more. How many stamps does "
            "{name} have now?|{a} - {b} + {c}|{name} now has {x} stamps.",
            lambda a, b, c: a - b + c,
        ),
        (
            "A crate holds {b} melons. How many melons are in {c} crates?|{b} * {c}|"
            "The crates hold {x} melons.",
            lambda a, b, c: b * c,
        ),
        (
            "A pond has {a} ducks, {c} swans and {b} geese. How many more ducks than geese are "
            "there?|{a} - {b}|There are {x} more ducks than geese.",
            lambda a, b, c: a - b,
        ),
        (
            "After spending {b} dollars, {name} has {a} dollars left. How much did {name} have "
            "at first?|{a} + {b}|{name} had {x} dollars at first.",
            lambda a, b, c: a + b,
        ),
        (
            "A hall has {c} rows of {b} chairs and {a} stools. How many seats is that?|"
            "{c} * {b} + {a}|The hall has {x} seats.",
            lambda a, b, c: c * b + a,
        ),
        (
            "{name} ran {b} laps, which is {c} fewer than the coach ran. How many laps did the "
            "coach run?|{b} + {c}|The coach ran {x} laps.",
            lambda a, b, c: b + c,
        ),
    ),
    "test": (
        (
            "A bus carried {a} passengers. At a stop {b} got off and {c} got on. How many "
            "passengers are on the bus now?|{a} - {b} + {c}|The bus now carries {x} passengers.",
            lambda a, b, c: a - b + c,
        ),
        (
            "{name} reads {b} pages a day. How many pages does {name} read in {c} days?|"
            "{b} * {c}|{name} reads {x} pages.",
            lambda a, b, c: b * c,
        ),
        (
            "A bakery made {a} rolls and {c} cakes, and sold {b} rolls. How many rolls are left?|"
            "{a} - {b}|The bakery has {x} rolls left.",
            lambda a, b, c: a - b,
        ),
        (
            "{name} lost {b} marbles and still has {a}. How many marbles did {name} start with?|"
            "{a} + {b}|{name} started with {x} marbles.",
            lambda a, b, c: a + b,
        ),
        (
            "Tickets cost {b} euros each and parking costs {a} euros. What do {c} tickets and "
            "parking cost together?|{c} * {b} + {a}|Tickets and parking cost {x} euros.",
            lambda a, b, c: c * b + a,
        ),
        (
            "An oak is {a} feet tall, which is {b} feet taller than a birch. How tall is the "
            "birch?|{a} - {b}|The birch is {x} feet tall.",
            lambda a, b, c: a - b,
        ),
        (
            "A farmer collected {b} eggs on Monday and {a} on Tuesday, but {c} broke. How many "
            "whole eggs remain?|{b} + {a} - {c}|The farmer has {x} whole eggs.",
            lambda a, b, c: b + a - c,
        ),
        (
            "{name} needs {a} points to win and has scored {b} and then {c}. How many more "
            "points are needed?|{a} - {b} - {c}|{name} needs {x} more points.",
            lambda a, b, c: a - b - c,
        ),
    ),
}

_FIRST_STEPS: dict[Split, tuple[tuple[str, _Formula], ...]] = {
    "tune": (
        ("work out how many days there are in {c} weeks.|{c} * 7", lambda a, b, c: c * 7),
        ("add {a} and {b}.|{a} + {b}", lambda a, b, c: a + b),
        ("find the largest of {b}, {a} and {c}.|the largest", lambda a, b, c: a),
    ),
    "test": (
        ("convert {c} years into months.|{c} * 12", lambda a, b, c: c * 12),
        ("find the difference between {a} and {b}.|{a} - {b}", lambda a, b, c: a - b),
        ("calculate the area of a {b} by {c} rectangle.|{b} * {c}", lambda a, b, c: b * c),
    ),
}

# Each step: operator, attribution hints, and the instruction templates of each split.
_STEPS: tuple[tuple[str, str, dict[Split, tuple[str, ...]]], ...] = (
    (
        "+",
        "+ add plus sum increase",
        {
            "tune": ("add {k} to the result.", "increase that number by {k}."),
            "test": ("add {k} to what you got.", "find the number that is {k} more than that."),
        },
    ),
    (
        "-",
        " - subtract minus reduce",
        {
            "tune": ("subtract {k} from the result.", "reduce that number by {k}."),
            "test": ("take {k} away from your answer.", "subtract {k} from that figure."),
        },
    ),
    (
        "*",
        "* × x multiply times product",
        {
            "tune": ("multiply the result by {k}.",),
            "test": ("multiply your answer by {k}.", "work out {k} times that amount."),
        },
    ),
    (
        "double",
        "* × x 2 double twice multiply",
        {"tune": ("double the result.",), "test": ("find twice that value.", "double it.")},
    ),
    (
        "/",
        "/ ÷ divide quotient",
        {
            "tune": ("divide the result by {k}.",),
            "test": (
                "divide that by {k}.",
                "share that equally among {k} people and say what each gets.",
            ),
        },
    ),
    (
        "from",
        " - subtract minus short",
        {
            "tune": ("subtract the result from {k}.",),
            "test": ("say how far that number falls short of {k}.",),
        },
    ),
)


def generate_problems(random: Random, split: Split, count: int) -> list[Task]:
    """Return `count` word problems. A template repeats only after all have been used."""
    templates = random.sample(_PROBLEMS[split], len(_PROBLEMS[split]))
    return [
        _fill_template(random, *templates[index % len(templates)], name)
        for index, name in enumerate(random.sample(NAMES, count))
    ]


def generate_first_step(random: Random, split: Split) -> Task:
    """Return a word problem or an instruction with a numeric answer."""
    if random.random() < 0.6:
        return generate_problems(random, split, 1)[0]
    return _fill_template(random, *random.choice(_FIRST_STEPS[split]), "")


def generate_steps(
    random: Random, split: Split, value: int, count: int, *, is_chained: bool
) -> list[Task]:
    """Return `count` steps on `value`, or each on the previous result if `is_chained`."""
    tasks: list[Task] = []
    while len(tasks) < count:
        for operator, hints, templates in random.sample(_STEPS, len(_STEPS)):
            if len(tasks) < count and (step := _apply_operator(random, operator, value)):
                operand, result, expression = step
                text = random.choice(templates[split]).format(k=operand)
                ideal = f"That gives {expression} = {result}."
                tasks.append(
                    Task(text, str(result), "number", 90, hints, ideal, is_imperative=True)
                )
                value = result if is_chained else value
    return tasks


def generate_result_condition(random: Random, split: Split, value: int, is_true: bool) -> str:
    """Return a condition on the earlier result `value` whose truth value is `is_true`."""
    subject = {"tune": "the result", "test": random.choice(("your answer", "that number"))}[split]
    if random.random() < 0.3:
        return f"{subject} is {'even' if (value % 2 == 0) == is_true else 'odd'}"
    return f"{subject} is {generate_comparison(random, split, value, is_true)}"


def generate_comparison(random: Random, split: Split, value: int, is_true: bool) -> str:
    """Return a predicate such as "over 40" whose truth value for `value` is `is_true`."""
    greater, less = {
        "tune": ("greater than", "less than"),
        "test": random.choice((("over", "under"), ("above", "below"))),
    }[split]
    is_lower_bound = value > 15 and random.random() < 0.5
    bound = (value - 3) // 10 * 10 if is_lower_bound else (value + 13) // 10 * 10
    return f"{greater if is_lower_bound == is_true else less} {bound}"


def has_unambiguous_answers(tasks: list[Task], prompt: str) -> bool:
    """Whether the numeric answers are distinct, and no computed answer occurs in `prompt`."""
    answers = [(t.text, extract_numbers(t.answer)[0]) for t in tasks if t.kind == "number"]
    computed_values = {value for text, value in answers if "largest" not in text}
    is_distinct = len({value for _, value in answers}) == len(answers)
    return is_distinct and computed_values.isdisjoint(extract_numbers(prompt))


def _fill_template(random: Random, template: str, formula: _Formula, name: str) -> Task:
    a, b, c = random.randint(41, 90), random.randint(11, 29), random.randint(3, 9)
    answer = formula(a, b, c)
    text, expression, *sentences = template.format(a=a, b=b, c=c, x=answer, name=name).split("|")
    ideal = " ".join([f"We take {expression}, which is {answer}.", *sentences])
    return Task(text, str(answer), "number", 180, ideal=ideal, is_imperative=not sentences)


def _apply_operator(random: Random, operator: str, value: int) -> tuple[int, int, str] | None:
    """Return the operand, result and expression, or `None` if the result is out of range."""
    addend, factor = random.randint(6, 39), random.randint(3, 6)
    divisor = next((d for d in (5, 4, 3, 2) if value % d == 0), 0)
    minuend = (value // 100 + 1) * 100
    operand, result, expression = {
        "+": (addend, value + addend, f"{value} + {addend}"),
        "-": (addend, value - addend, f"{value} - {addend}"),
        "*": (factor, value * factor, f"{value} * {factor}"),
        "double": (2, value * 2, f"{value} * 2"),
        "/": (divisor, divisor and value // divisor, f"{value} / {divisor}"),
        "from": (minuend, minuend - value, f"{minuend} - {value}"),
    }[operator]
    return (operand, result, expression) if 10 <= result < max(600, value + 40) else None
