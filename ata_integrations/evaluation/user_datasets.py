"""Cases from users' JSON Lines, JSON or CSV files, and from ComplexBench's release file."""

import ast
import json
import logging
import re
import warnings
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from ata_integrations.errors import DataError, StructureLimitError
from ata_integrations.evaluation.cases import Case, Check, Family
from ata_integrations.evaluation.numbers import is_number, normalize_minus_signs
from ata_integrations.protocol.request import Message
from ata_integrations.structure import identify
from ata_integrations.utils.row_reader import Row, normalize_column_name, read_table

_PROMPT_COLUMNS = {"prompt", "userprompt"}
_LIST_COLUMN = re.compile(r"(?P<field>answer|task|avoid)(?P<plural>s?)(?P<number>\d{0,4})")
_SYSTEM_COLUMN = re.compile(r"system(?:prompt|message|instructions?)?")
_FULL_WIDTH_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "￥￡", "¥£"
)
"""Translates full-width characters to ASCII. NFKC would also turn 10² into 102."""
_UNSUPPORTED_NUMBER = re.compile(
    r"""-?\d[\d.'’\s]*,\d+ | -?\d{1,3}(?:[.'’\s]\d{3})+(?:\.\d+)? | -?[\d.]+[eE][+-]?\d+
    | \([$€£]?\d[\d,.]*\) | \d[\d,.]*-""",
    re.VERBOSE,
)
"""A decimal comma, another thousands separator, an exponent, or an accounting negative."""
_MISSING_VALUE = re.compile(r"NaN|nan|NA|<NA>|#N/A|#[A-Z][A-Z/0]+[!?]")
"""A missing value as pandas or R exports it, or a spreadsheet's error value."""
_AMBIGUOUS_NUMBER = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")
"""A decimal fraction in one locale, and a thousands group in another."""
_STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")
_COMPLEXBENCH_FAMILIES: dict[str, Family] = {"Chain": "chain", "Selection": "branch"}
_TOKENS_PER_TASK, _COMPLEXBENCH_MAX_TOKENS = 256, 2048

logger = logging.getLogger(__name__)


def read_cases(path: str | Path, suite_name: str) -> list[Case]:
    """Return the cases in `path`. `docs/quality.md` describes the columns."""
    path = Path(path)
    first_locations: dict[tuple[str, ...], str] = {}
    cases, ignored_columns = [], set[str]()
    table = read_table(
        path, lambda names: bool(names & _PROMPT_COLUMNS), "prompt,answer 1,answer 2"
    )
    for location, row in table.rows:
        if "main_id" in row:
            cases.append(_build_complexbench_case(location, row, suite_name))
            continue
        ignored_columns.update(name for name in row if name and not _is_known_column(name))
        columns = _normalize_columns(location, row, table.delimiter)
        cases.append(case := _build_case(location, columns, suite_name))
        first_location = first_locations.setdefault(
            tuple(message.content for message in case.messages), location
        )
        if first_location != location:
            raise DataError(f"{location} repeats the prompt of {first_location}. Remove one.")
    if not cases:
        raise DataError(f"{path} contains no prompts.")
    if ignored_columns:
        logger.warning("%r: ignoring the columns %r.", str(path), sorted(ignored_columns))
    return cases


def _is_known_column(name: str) -> bool:
    name = normalize_column_name(name)
    match = _SYSTEM_COLUMN.fullmatch(name) or _LIST_COLUMN.fullmatch(name)
    return name in _PROMPT_COLUMNS or bool(match)


def _normalize_columns(location: str, row: Row, delimiter: str | None) -> Row:
    """Return the non-empty known columns under the keys `prompt`, `system`, `answer1` and so on."""
    columns: Row = {}
    for name, value in row.items():
        if not _is_known_column(name) or value is None or not str(value).strip():
            continue
        key = normalize_column_name(name)
        if match := _LIST_COLUMN.fullmatch(key):
            key = match["field"] + match["number"]
            # Spreadsheets use semicolons in locales with a decimal comma.
            is_localized = delimiter == ";" and match["field"] != "task"
            if is_localized and _AMBIGUOUS_NUMBER.fullmatch(value.strip().strip("$€£% ")):
                raise DataError(
                    f"{location}: {value!r} may be thousands or a fraction. Write thousands as "
                    "1234, and a fraction as 1.2340."
                )
            if delimiter:
                is_list_column = bool(match["plural"]) or match["field"] == "avoid"
                value = _parse_csv_cell(location, value.strip(), is_list_column=is_list_column)
        else:
            key = "prompt" if key in _PROMPT_COLUMNS else "system"
        if key in columns:
            raise DataError(f"{location} has a second column for {key!r}: {name!r}. Remove one.")
        columns[key] = value
    return columns


def _parse_csv_cell(location: str, cell: str, *, is_list_column: bool) -> Any:
    """Return the list that a CSV cell holds, or `cell` itself if it is ordinary text.

    In a singular column, a list without strings, such as `[0, 1]`, may be the literal answer.
    """
    if _MISSING_VALUE.fullmatch(cell):
        raise DataError(
            f"{location}: {cell!r} marks a missing or failed value. Clear the cell, or write "
            f'literal text as ["{cell}"].'
        )
    if is_list_column and cell.startswith(("{", "(")):
        value = _parse_literal(cell)  # `_parse_alternatives` rejects these containers.
        return value if isinstance(value, dict | tuple | set) else cell
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    value = _parse_literal(cell)
    if isinstance(value, list) and (is_list_column or not value or re.search("['\"]", cell)):
        return value
    if isinstance(value, list) or is_list_column:
        raise DataError(
            f"{location}: {cell!r} may be a list or literal text. Quote a list's items, as in "
            f'["a", "1"], or write literal text as ["{cell}"].'
        )
    return cell


def _parse_literal(text: str) -> Any:
    """Parse a cell as JSON, or as Python or NumPy prints a value. Return `None` on failure."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # NumPy omits the commas, and Python would concatenate the adjacent strings.
    text = _STRING_LITERAL.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    with (
        suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.literal_eval(text)
    return None


def _build_case(location: str, columns: Row, suite_name: str) -> Case:
    prompt, system_prompt = columns.get("prompt"), columns.get("system", "")
    if not isinstance(prompt, str):
        raise DataError(f"{location} has no text in the column 'prompt'.")
    if not isinstance(system_prompt, str):
        raise DataError(f"{location}: the system message must be text; got {system_prompt!r}.")
    prompt, system_prompt = prompt.strip(), system_prompt.strip()
    answers, tasks, avoided = (
        _collect_values(location, columns, field) for field in ("answer", "task", "avoid")
    )
    if not answers:
        raise DataError(f"{location} has no answers. Give one for each sub-task, in order.")
    if tasks and len(tasks) != len(answers):
        raise DataError(f"{location} has {len(answers)} answers but {len(tasks)} tasks.")
    try:
        leaves = identify(prompt).leaves()
    except StructureLimitError as error:
        raise DataError(f"{location}: {error}") from error
    task_texts = [task[0] for task in tasks] or [leaf.text for leaf in leaves]
    if len(task_texts) != len(answers):
        task_texts = [prompt] if len(answers) == 1 else [""] * len(answers)
    checks = tuple(
        Check(
            kind="number" if all(map(is_number, alternatives)) else "phrase",
            task=text,
            answers=alternatives,
            rivals=tuple(value for values in avoided for value in values),
        )
        for text, alternatives in zip(task_texts, answers, strict=True)
    )
    return Case(
        prompt=prompt,
        checks=checks,
        budget=_TOKENS_PER_TASK * (len(checks) + 1),
        suite=suite_name,
        labelled=any(leaf.label for leaf in leaves),
        size=len(checks),
        history=(Message(role="system", content=system_prompt),) if system_prompt else (),
    )


def _collect_values(location: str, columns: Row, field: str) -> list[tuple[str, ...]]:
    """Return the alternatives for each sub-task from `field`, `field1`, `field2` and so on.

    A list in the unnumbered column has one item per sub-task; in a numbered column, alternatives.
    """
    numbered = {
        int(key.removeprefix(field)): value
        for key, value in columns.items()
        if key.startswith(field) and key != field
    }
    unnumbered = columns.get(field, [])
    values = unnumbered if isinstance(unnumbered, list) else [unnumbered]
    # pandas renames duplicate columns to `answer`, `answer.1`; people write `answer`, `answer 2`.
    first_number = min([2 if values else 1, *numbered])
    values = values + [numbered.get(n) for n in range(first_number, max(numbered, default=-1) + 1)]
    parsed = [_parse_alternatives(location, value, split=field != "task") for value in values]
    while parsed and not parsed[-1]:
        parsed.pop()
    if not all(parsed) and field != "avoid":
        number = parsed.index(()) + 1
        raise DataError(f"{location} leaves {field} {number} empty, but not a later one.")
    return parsed


def _parse_alternatives(location: str, value: Any, *, split: bool) -> tuple[str, ...]:
    if isinstance(value, list):
        return tuple(
            text for item in value for text in _parse_alternatives(location, item, split=False)
        )
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise DataError(f"{location}: expected text or a number; got {value!r}.")
    if value is None:
        return ()
    text = f"{Decimal(str(value)):f}" if isinstance(value, float) else str(value)
    parts = text.split("|") if split else [text]
    return tuple(_normalize_answer(location, part.strip()) for part in parts if part.strip())


def _normalize_answer(location: str, text: str) -> str:
    """Strip a number's currency and percent signs, and reject an ambiguous number format."""
    number = normalize_minus_signs(text.translate(_FULL_WIDTH_FORMS))
    number = re.sub(r"^-[$€£¥]", "-", number).strip("$€£¥%+ ")
    number = re.sub(r"^(-?)\.(?=\d+$)", r"\g<1>0.", number)
    if is_number(number) and not re.match(r"-?0,", number):
        return number.replace(",", "")
    if _UNSUPPORTED_NUMBER.fullmatch(number):
        raise DataError(f"{location}: write the number {text!r} in plain digits, such as 1234.5.")
    return text


def _build_complexbench_case(location: str, row: Row, suite_name: str) -> Case:
    try:
        questions = row["scoring_questions"]
        point_ids = [question["point_id"] for question in questions]
        checks = tuple(
            Check(
                kind="judged",
                task=question["question"],
                arguments={"needs": [point_ids.index(point_id) for point_id in question["dep"]]},
            )
            for question in questions
        )
        kind, _, depth = row["category"].rpartition("_")
        kind = kind or depth
        return Case(
            prompt=row["instruction"],
            checks=checks,
            budget=_COMPLEXBENCH_MAX_TOKENS,
            suite=f"{suite_name} {kind}",
            family=_COMPLEXBENCH_FAMILIES.get(kind, "other"),
            size=int(depth) if depth.isdecimal() else 1,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        message = f"{location} is not in ComplexBench's release format ({error!r})."
        raise DataError(message) from error
