"""Suites of requests to an agent, scored by the calls of all its turns.

`Case.reference` holds the expected `calls`, and optionally the `results` of tools by name, the
read-only `lookups` (the first is required) and the tools of the `wrong_arm`.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from ata_integrations.evaluation.cases import Case, Metrics, Split
from ata_integrations.evaluation.suites import people
from ata_integrations.evaluation.suites.prompt_builder import Samples
from ata_integrations.evaluation.suites.public import read_xquad
from ata_integrations.evaluation.suites.splits import read_split
from ata_integrations.protocol.request import Tool, ToolCall
from ata_integrations.utils.row_reader import Row

_MAX_TOKENS = 256
"""The token limit of each turn."""
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_STEP_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_IGNORED_CHARACTER = re.compile(r"[ ,./_*^-]")
_RESULT_REFERENCE = re.compile(r"\$(var\d+)\.(\w+)\$")
_THRESHOLD = re.compile(r"(more|less) than (\d+)")
_ANY_VALUE = "<any>"


def _create_tool(name: str, description: str, *parameters: str) -> Tool:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return Tool(name=name, description=description, parameters=schema)


_READ_TOOLS = (
    _create_tool("get_metric", "Get a website metric's daily values.", "metric", "since"),
    _create_tool("search_events", "Find calendar events with a person.", "person"),
    _create_tool("search_emails", "Find emails from a person.", "person"),
    _create_tool("search_tasks", "Find a person's tasks.", "person"),
    _create_tool("search_customers", "Find customers in the CRM.", "name"),
)
_ACTION_TOOLS = (
    _create_tool("create_plot", "Plot a website metric.", "metric", "plot_type"),
    _create_tool("create_event", "Book a meeting.", "title", "person", "start"),
    _create_tool("send_email", "Send an email.", "person", "subject", "body"),
    _create_tool("create_task", "Add a task to a board.", "title", "person", "board"),
    _create_tool("delete_customer", "Delete a customer from the CRM.", "customer_id"),
)


def load_branches(split: Split) -> list[Case]:
    """Return the conditional requests of `agent_branches.toml`. `Case.wording` is the domain."""
    text = Path(__file__).with_name("agent_branches.toml").read_text(encoding="utf-8")
    cases = []
    for domain_name, domain in tomllib.loads(text)[split].items():
        tools = {name: _create_tool(name, *fields) for name, fields in domain["tools"].items()}
        lookup = next(iter(tools))
        for entry in domain["requests"]:
            arms = entry["then"], entry.get("else", [])
            right_arm, wrong_arm = arms if entry["holds"] else arms[::-1]
            case = _build_case(
                entry["prompt"],
                tools.values(),
                calls=[
                    _build_expected_call(tools[name], {domain["tools"][name][1]: entry["key"]})
                    for name in right_arm
                ],
                results={lookup: entry["result"]},
                lookups=[lookup],
                wrong_arm=wrong_arm,
            )
            cases.append(case.model_copy(update={"wording": domain_name}))
    return cases


def read_bfcl(category: str, _: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield BFCL's requests whose category starts with `category`."""
    for row in _read_shuffled_rows(data, "bfcl", split):
        if row["category"].startswith(category):
            tools = [
                Tool(**function | {"parameters": _convert_schema(function["parameters"])})
                for function in row["functions"]
            ]
            yield _build_case(row["question"], tools, calls=row["ground_truth"])


def read_no_tool_cases(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield questions on an XQuAD passage, with tools that are irrelevant to them."""
    for case in read_xquad(Random(0), split, sizes, data):
        yield case and _build_case(case.prompt, _READ_TOOLS + _ACTION_TOOLS, calls=[])


def read_workbench(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield WorkBench's requests that compare a metric with a threshold, except the CRM ones.

    `get_metric` returns a value that selects the row's calls, whose arguments are not scored.
    """
    actions = {tool.name: tool for tool in _ACTION_TOOLS}
    for row in _read_shuffled_rows(data, "workbench", split):
        if "{threshold}" not in row["template"] or "crm" in row["domains"]:
            continue
        names = [call.split(".")[1] for call in row["calls"]]
        else_arm = ["send_email"] if "otherwise" in row["template"] else []
        [(direction, threshold), *_rest] = _THRESHOLD.findall(row["query"])
        is_above = (direction == "more") == (names != else_arm)
        value = 2 * int(threshold) + 1 if is_above else int(threshold) / 2
        yield _build_case(
            row["query"],
            _READ_TOOLS + _ACTION_TOOLS,
            calls=[_build_expected_call(actions[name], {}) for name in names],
            results={"get_metric": f"The value was {value} on every day."},
            lookups=[tool.name for tool in _READ_TOOLS],
            wrong_arm=[name for name in actions if name not in names],
        )


def read_tool_steps(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield NESTFUL's requests in which a later call takes a field of an earlier result."""
    trained_ids = people.load_labelled_prompts(data, "tune") if split == "test" else {}
    rows = _read_shuffled_rows(data, "tool_steps", split)
    return (_build_steps_case(row) for row in rows if row["id"] not in trained_ids)


def compute_metrics(case: Case, turns: Sequence[Sequence[ToolCall]]) -> Metrics:
    """Score the calls that ran in each of `turns`."""
    reference, calls = case.reference, [call for turn in turns for call in turn]
    lookups, names = reference.get("lookups", []), {call.name for call in calls}
    actions = [call for call in calls if call.name not in lookups]
    is_right = names.issuperset(lookups[:1]) and _is_exact_match(actions, reference["calls"])
    counts = {"fully right": int(is_right)}
    if "wrong_arm" in reference:
        counts["wrong arm acted"] = int(not names.isdisjoint(reference["wrong_arm"]))
        first_calls = next(filter(None, turns), ())
        counts["acted before lookup"] = int(any(call.name not in lookups for call in first_calls))
    return {name: (count, 1) for name, count in (counts | {"calls per 100": len(calls)}).items()}


def _build_case(prompt: str, tools: Iterable[Tool], **reference: Any) -> Case:
    return Case(prompt=prompt, checks=(), budget=_MAX_TOKENS, tools=(*tools,), reference=reference)


def _build_expected_call(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a call in BFCL's format that requires `arguments`, and accepts any others."""
    accepted = {name: [_ANY_VALUE, ""] for name in tool.parameters["properties"]}
    return {tool.name: accepted | {name: [value, str(value)] for name, value in arguments.items()}}


def _build_steps_case(row: Row) -> Case | None:
    """Return `None` unless each tool is called once, and each reference is one scalar argument.

    The source has no results, so each referenced field gets a generated value. Only the arguments
    that take those values are scored.
    """
    tools = {tool["name"]: _convert_step_tool(tool) for tool in row["tools"]}
    names = {call["label"]: call["name"] for call in row["gold_calls"]}
    if row["flags"] or len(set(names.values())) < len(names):
        return None
    random, calls = Random(row["id"]), []
    results: dict[str, dict[str, int]] = {}
    for call in row["gold_calls"]:
        tool, arguments = tools[call["name"]], {}
        for name, value in call["arguments"].items():
            if "$var" not in str(value):
                continue
            match = _RESULT_REFERENCE.fullmatch(str(value))
            if not match or tool.parameters["properties"][name]["type"] not in _STEP_TYPES[:3]:
                return None
            result = results.setdefault(names[match[1]], {})
            arguments[name] = result.setdefault(match[2], random.randrange(101, 1000))
        calls.append(_build_expected_call(tool, arguments))
    texts = {name: json.dumps(result) for name, result in results.items()}
    return _build_case(row["request"], tools.values(), calls=calls, results=texts)


def _convert_step_tool(tool: Row) -> Tool:
    """Convert a NESTFUL tool. A parameter with no JSON type is a string."""
    properties = {}
    for name, parameter in tool["parameters"].items():
        json_type = parameter.get("type", "").lower()
        json_type = json_type if json_type in _STEP_TYPES else "string"
        properties[name] = {"type": json_type, "description": parameter.get("description", "")}
    required = [name for name in properties if tool["parameters"][name].get("required")]
    schema = {"type": "object", "properties": properties, "required": required}
    return Tool(name=tool["name"], description=tool["description"], parameters=schema)


def _read_shuffled_rows(data: Path, name: str, split: Split) -> list[Row]:
    rows = read_split(data, name, split)
    Random(0).shuffle(rows)
    return rows


def _convert_schema(node: dict[str, Any]) -> dict[str, Any]:
    """Convert BFCL's Python-style schema to a JSON Schema."""
    schema = {key: value for key, value in node.items() if key not in ("type", "optional")}
    if "properties" in node:
        schema["properties"] = {k: _convert_schema(v) for k, v in node["properties"].items()}
    if "items" in node:
        schema["items"] = _convert_schema(node["items"])
    json_type = _JSON_TYPES.get(node["type"], node["type"])
    return schema if json_type == "any" else {"type": json_type} | schema


def _is_exact_match(calls: Sequence[ToolCall], expected_calls: list[dict[str, Any]]) -> bool:
    """Whether `calls` match `expected_calls` one to one, in any order."""
    if not calls or len(calls) != len(expected_calls):
        return len(calls) == len(expected_calls)
    call, *other_calls = calls
    return any(
        call.name in expected
        and _is_accepted_value(call.arguments, expected[call.name])
        and _is_exact_match(other_calls, expected_calls[:index] + expected_calls[index + 1 :])
        for index, expected in enumerate(expected_calls)
    )


def _is_accepted_value(actual: Any, expected: Any) -> bool:
    """Compare as BFCL does. A dict lists each key's accepted values; "" accepts its absence."""
    if expected == _ANY_VALUE:
        return True
    match actual, expected:
        case dict(), dict():
            return actual.keys() <= expected.keys() and all(
                any(_is_accepted_value(actual[key], value) for value in values)
                if key in actual
                else "" in values
                for key, values in expected.items()
            )
        case list(), list():
            is_same_length = len(actual) == len(expected)
            return is_same_length and all(map(_is_accepted_value, actual, expected, strict=True))
        case str(), str():
            return len({_IGNORED_CHARACTER.sub("", s).lower() for s in (actual, expected)}) == 1
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)
