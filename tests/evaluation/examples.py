"""Factories for small cases and results."""

import json

from ata_integrations.evaluation import Case, Check, Result


def make_case(prompt="What is 2 + 2?", answers=("4",), **fields):
    checks = [Check(kind="number", task=prompt, answers=(answer,)) for answer in answers]
    return Case(**{"prompt": prompt, "checks": checks, "budget": 9, "suite": "sums"} | fields)


def make_result(answer="4", method="direct", key=None, case=None, **fields):
    case = case or make_case()
    usage = {"cut": False, "input_tokens": 9, "output_tokens": 1, "seconds": 0.5, "report": {}}
    key = key or f"{method} {case.prompt}"
    return Result(key=key, model="m", method=method, answer=answer, case=case, **usage | fields)


def write_json_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
