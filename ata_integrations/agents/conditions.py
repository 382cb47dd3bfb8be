"""Deciding a condition on tool results.

A small model cannot tell whether a statement is true, least of all a negated or numeric one, but it
can answer a plain question and copy numbers. So a condition becomes an affirmative question and the
answer that meets it, and code does the negation and the arithmetic.
"""

import operator
from typing import Self

import regex
from pydantic import BaseModel

from ata_integrations.agents.probes import ask_yes_no, generate_line
from ata_integrations.agents.tool_log import remove_calls
from ata_integrations.execution.backend import Backend, Program

MAX_NO_PROBABILITY, MIN_YES_PROBABILITY = 0.47, 0.55
"""Between these probabilities of "Yes", the answer is undetermined."""
MIN_CONTRADICTION_PROBABILITY = 0.98
"""A direct answer this probable contradicts a comparison, which may miss part of the question."""
PER_ITEM = "it differs for each item"

QUESTION_EXAMPLES = (
    "Write the yes/no question that decides the condition. Name its subject. Use no negation, "
    "unless the condition has several parts.",
    "Request: Renew the lease of flat 4B if it ends this month.\nCondition: it ends this month",
    "Does the lease of flat 4B end this month?",
    "Request: Is the oven on? If not, preheat it.\nCondition: If not",
    "Is the oven on?",
    "Request: Get the rank of Mia, and call her if that is under 3.\nCondition: that is under 3",
    "Is the rank of Mia under 3?",
    "Request: Go through my photos, and delete each if it is blurry.\nCondition: it is blurry",
    PER_ITEM,
    "Request: If Jo hasn't replied to my letter, phone her.\n"
    "Condition: Jo hasn't replied to my letter",
    "Has Jo replied to my letter?",
    "Request: See whether the ferry is full. If so, book a bus.\nCondition: If so",
    "Is the ferry full?",
    "Request: Call Ed if van 2 is clean but not fuelled.\n"
    "Condition: van 2 is clean but not fuelled",
    "Is van 2 clean but not fuelled?",
    "Request: Lock the gym when no one is inside.\nCondition: no one is inside",
    "Is anyone inside the gym?",
)
CLAUSE_EXAMPLES = (
    "Complete the condition into a full clause.",
    "Is the oven on?\nIf not",
    "If the oven is not on.",
    "Is the rank of Mia under 3?\nthat is under 3",
    "If the rank of Mia is under 3.",
    "Did I pay Jo?\nI haven't",
    "If I did not pay Jo.",
    "Is the ferry full?\nIf so",
    "If the ferry is full.",
    "Is anyone inside the gym?\nno one is inside",
    "If no one is inside the gym.",
    "Did the pump fail?\nif it did",
    "If the pump failed.",
    "Are the seats free?\nif they aren't",
    "If the seats are not free.",
)
ANSWER_EXAMPLES = (
    "Answer the question from the record, with Yes or No. "
    "If the record does not tell, say Unknown.",
    'get_door({"id": 3}) returned: open\nIs door 3 locked?',
    "No",
    'get_visa({"name": "Li"}) returned: {"state": "granted"}\nHas the visa of Li been approved?',
    "Yes",
    'get_game({"id": 7}) returned: Played in full.\nWas game 7 postponed?',
    "No",
    'get_song({"title": "Help"}) returned: 138 seconds\nIs Help in my playlist?',
    "Unknown",
    'get_car({"id": "K2"}) returned: One tyre is flat.\nDoes K2 need a repair?',
    "Yes",
    'get_pump({"id": 2}) returned: Leaks: none\nIs pump 2 leaking?',
    "No",
)
POLARITY_EXAMPLES = (
    "Answer the question from the note, with Yes or No.",
    "Note: the oven is not on\nIs the oven on?",
    "No",
    "Note: the rank of Mia is under 3\nIs the rank of Mia under 3?",
    "Yes",
    "Note: no one is inside the gym\nIs anyone inside the gym?",
    "No",
    "Note: I did not pay Jo last week\nDid I pay Jo last week?",
    "No",
    "Note: I have a seat on the ferry\nDo I have a seat on the ferry?",
    "Yes",
    "Note: the pump failed\nDid the pump fail?",
    "Yes",
)
COMPARISON_EXAMPLES = (
    "Write the limit that the question sets, and then the value in the record, in the same unit. "
    "If the question is more than one comparison, its limit is none.",
    'get_seats({"id": "T2"}) returned: {"cars": 3, "seats": 14}\n'
    "Does T2 have more than 40 seats left?",
    "Limit: > 40. Value: 14",
    'get_price({"item": "tea"}) returned: $9\nIs tea under $8?',
    "Limit: < 8. Value: 9",
    'get_score({"name": "Al"}) returned: Points: 850.\nHas Al reached 600 points?',
    "Limit: >= 600. Value: 850",
    'get_visa({"name": "Li"}) returned: 2 stamps\nIs Li in the country for the next 6 days?',
    "Limit: none",
    'get_tide({"port": "Hull"}) returned: Peak: 2 m\nWas the tide ever above 5 m after June 9?',
    "Limit: > 5. Value: 2",
    'get_fuel({"id": "K2"}) returned: Minimum: 3 l\nIs the fuel below 10 l on any day in May?',
    "Limit: < 10. Value: 3",
    'get_bag({"id": 7}) returned: 31 kg\nIs bag 7 at most 23 kg?',
    "Limit: <= 23. Value: 31",
)
_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
_COMPARISON = regex.compile(
    rf"Limit: (?P<operator>[<>]=?) \p{{Sc}}?(?P<limit>{_NUMBER})(?P<unit>\D*)\. "
    rf"Value: \p{{Sc}}?(?P<value>{_NUMBER})(?P<value_unit>\D*)"
)
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(BaseModel):
    """A condition that can be read without the request."""

    statement: str
    question: str
    expected_answer: bool | None
    """The answer to ``question`` if ``statement`` holds, or ``None`` if that is unclear."""

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Use the user's wording as it is."""
        return cls(statement=text, question=f"Is it true that {text}?", expected_answer=True)


def restate_condition(backend: Backend, request_text: str, text: str) -> Program[Condition | None]:
    """Resolve the ellipses and pronouns of ``text``. Return ``None`` if it applies per item."""
    prompt = f"Request: {request_text}\nCondition: {text}"
    question = yield from generate_line(backend, QUESTION_EXAMPLES, prompt)
    if PER_ITEM in question.casefold():
        return None
    if not question:
        return Condition.from_text(text)
    clause = yield from generate_line(backend, CLAUSE_EXAMPLES, f"{question}\n{text}")
    statement = clause.removeprefix("If ") or text
    prompt = f"Note: {statement}\n{question}"
    probability = yield from ask_yes_no(backend, POLARITY_EXAMPLES, prompt)
    return Condition(
        statement=statement, question=question, expected_answer=_read_answer(probability)
    )


def decide_condition(backend: Backend, facts: str, condition: Condition) -> Program[float]:
    """Return 1 if ``condition`` holds, 0 if it does not, and 0.5 if that is undetermined."""
    prompt = f"{facts}\n{condition.question}"
    probability = yield from ask_yes_no(backend, ANSWER_EXAMPLES, prompt)
    answer, comparison = _read_answer(probability), ""
    if regex.search(r"\d", remove_calls(facts)):
        comparison = yield from generate_line(backend, COMPARISON_EXAMPLES, prompt)
    if (match := _COMPARISON.fullmatch(comparison)) and match["unit"] == match["value_unit"]:
        limit, value = (float(number.replace(",", "")) for number in match.group("limit", "value"))
        answer = _OPERATORS[match["operator"]](value, limit)
        if abs(answer - probability) >= MIN_CONTRADICTION_PROBABILITY:
            return 0.5
    if answer is None or condition.expected_answer is None:
        return 0.5
    return float(answer == condition.expected_answer)


def _read_answer(probability: float) -> bool | None:
    return None if MAX_NO_PROBABILITY < probability < MIN_YES_PROBABILITY else probability > 0.5
