"""Short generated passages, with questions and conditions on their facts."""

from dataclasses import dataclass
from random import Random

from ata_integrations.evaluation.suites.prompt_builder import Task


def _split_values(values: str) -> tuple[str, ...]:
    return tuple(values.split(", "))


NAMES = _split_values(
    "Maya, Omar, Lena, Ravi, Nora, Felix, Ingrid, Tomas, Priya, Hugo, Sofia, Kenji"
)
_CITIES = _split_values(
    "Oslo, Lisbon, Denver, Nairobi, Osaka, Glasgow, Lima, Perth, Krakow, Toronto"
)
_DAYS = _split_values("Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday")
_MONTHS = _split_values("January, February, April, June, July, September, October, November")
_COLOURS = _split_values("red, green, yellow, purple, black, white, silver, blue")
_JOBS = _split_values("nurse, teacher, plumber, lawyer, baker, pilot, dentist, librarian")
_PETS = _split_values("parrot, rabbit, hamster, tortoise, cat, dog, goldfish")
_SPORTS = _split_values("tennis, hockey, golf, rugby, cricket, volleyball, badminton")
_GOODS = _split_values("kettle, lamp, backpack, toaster, blanket, helmet, printer")
_DISHES = _split_values("lasagne, curry, risotto, salmon, paella, goulash, ramen")
_NUMBERS = tuple(map(str, range(21, 80)))

# Each fact: its possible values {v}, and "sentence|question|instruction|condition".
_TOPICS: tuple[tuple[tuple[tuple[str, ...], str], ...], ...] = (
    (
        (_JOBS, "{N} works as a {v}.|What is {N}'s job?|name {N}'s job|{N} is a {v}"),
        (_NUMBERS, "{N} is {v} years old.|How old is {N}?|give {N}'s age|{N}'s age is {v}"),
        (
            _CITIES,
            "Home is a flat in {v}.|Which city does {N} live in?|say where {N} lives|"
            "{N} lives in {v}",
        ),
        (
            _PETS,
            "A {v} shares the flat.|What pet does {N} have?|name {N}'s pet|{N} has a {v}",
        ),
        (
            _SPORTS,
            "Weekends are for playing {v}.|Which sport does {N} play?|"
            "tell me which sport {N} plays|{N} plays {v}",
        ),
    ),
    (
        (_GOODS, "{N} ordered a {v}.|What did {N} order?|name the product|the order is for a {v}"),
        (
            _COLOURS,
            "The chosen colour was {v}.|Which colour was chosen?|state the colour|the item is {v}",
        ),
        (
            _NUMBERS,
            "It cost {v} dollars.|How much did it cost?|give the price|the price in dollars is {v}",
        ),
        (
            _CITIES,
            "The parcel left our {v} warehouse.|Which warehouse sent the parcel?|"
            "say where the parcel was sent from|the parcel came from {v}",
        ),
        (
            _DAYS,
            "It arrived on {v}.|On which day did it arrive?|tell me the day of arrival|"
            "it arrived on a {v}",
        ),
    ),
    (
        (
            _CITIES,
            "This year's conference is in {v}.|Where is the conference?|name the host city|"
            "the conference is in {v}",
        ),
        (
            _MONTHS,
            "It opens in early {v}.|In which month does it open?|give the opening month|"
            "it opens in {v}",
        ),
        (
            NAMES,
            "{v} gives the keynote.|Who gives the keynote?|name the keynote speaker|"
            "the keynote speaker is {v}",
        ),
        (
            _NUMBERS,
            "There will be {v} talks.|How many talks will there be?|state the number of talks|"
            "the number of talks is {v}",
        ),
        (
            _DISHES,
            "Guests get {v} at the closing dinner.|What is served at the dinner?|"
            "say what is served at the dinner|{v} is served at the dinner",
        ),
    ),
    (
        (
            _DAYS,
            "We ate at the bistro last {v}.|On which day was the meal?|"
            "give the day of the visit|the visit was on a {v}",
        ),
        (
            _DISHES,
            "I had the {v}.|Which dish did the reviewer have?|name the dish|the reviewer ate {v}",
        ),
        (
            NAMES,
            "Our waiter was {v}.|Who was the waiter?|give the waiter's name|"
            "the waiter was called {v}",
        ),
        (
            _NUMBERS,
            "The bill came to {v} euros.|How much was the bill?|state the size of the bill|"
            "the bill in euros is {v}",
        ),
        (
            _COLOURS,
            "The walls are painted {v}.|What colour are the walls?|tell me the wall colour|"
            "the walls are {v}",
        ),
    ),
)
_SENTIMENT_SENTENCES = {
    True: ("All in all it was wonderful.", "I loved every minute and will be back."),
    False: ("All in all it was dreadful.", "I hated it and will never go back."),
}
# Each link from {k} to {v}: its values, and "sentence|first instruction|later instruction".
_LINKS = (
    (NAMES[6:], "{k} reports to {v}.|find out who {k} reports to.|"),
    (_CITIES, "{k} is based in {v}.||say which city that person is based in."),
    (_MONTHS, "The {k} office opened in {v}.||give the month in which that office opened."),
    (_COLOURS, "Offices opened in {k} have {v} doors.||tell me the colour of its doors."),
)


@dataclass(frozen=True)
class Fact:
    """One statement of a record."""

    value: str
    distractors: tuple[str, ...]
    """Incorrect values of the same type."""
    sentence: str
    question: str
    instruction: str
    condition: str
    """A template with `{v}` for the value."""

    def build_task(self, *, is_imperative: bool = False) -> Task:
        """Return the sub-task that asks for `value`."""
        return Task(
            f"{self.instruction}." if is_imperative else self.question,
            self.value,
            budget=40,
            hints=self.sentence.replace(self.value, "") + f" {self.question} {self.instruction}",
            ideal=self.sentence,
            is_imperative=is_imperative,
        )


@dataclass(frozen=True)
class Record:
    """A passage, and its facts in random order."""

    text: str
    facts: tuple[Fact, ...]
    is_positive: bool | None
    """The sentiment of a review; `None` for other topics."""


def generate_record(random: Random) -> Record:
    """Return a personal profile, a purchase, an announcement or a review."""
    topic, name = random.choice(_TOPICS), random.choice(NAMES)
    facts = []
    for values, templates in topic:
        value, *distractors = random.sample(values, 6)
        sentence, question, instruction, condition = templates.replace("{N}", name).split("|")
        sentence = sentence.format(v=value)
        facts.append(Fact(value, tuple(distractors), sentence, question, instruction, condition))
    sentences = [fact.sentence for fact in facts]
    is_positive = random.random() < 0.5 if topic is _TOPICS[-1] else None
    if is_positive is not None:
        sentences.append(random.choice(_SENTIMENT_SENTENCES[is_positive]))
    return Record(" ".join(sentences), tuple(random.sample(facts, len(facts))), is_positive)


def generate_lookup_chain(random: Random, count: int) -> tuple[str, list[Task]]:
    """Return a passage and `count` (at most 4) lookups, each keyed by the previous answer."""
    keys, sentences, tasks = random.sample(NAMES[:6], 2), [], []
    for possible_values, templates in _LINKS[:count]:
        values = random.sample(possible_values, 2)
        sentence, *instructions = templates.split("|")
        pair = [sentence.format(k=key, v=value) for key, value in zip(keys, values, strict=True)]
        text, hints = "".join(instructions).format(k=keys[0]), sentence.format(k="", v="")
        tasks.append(
            Task(text, values[0], budget=50, hints=hints, ideal=pair[0], is_imperative=True)
        )
        sentences += random.sample(pair, 2)
        keys = values
    return " ".join(sentences), tasks
