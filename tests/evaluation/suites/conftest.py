import json

import pytest

from ata_integrations.evaluation.suites import people

WORDS = [a + b + "mon" for a in ("ba", "ce", "di", "fo", "gu", "ha") for b in "klmnprst"]
SENTENCE_START = "One of the parts that it is made of is called"
BFCL_SCHEMA = {
    "type": "dict",
    "properties": {"item": {"type": "string"}, "scale": {"type": "float", "optional": True}},
    "required": ["item"],
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Synthetic rows in the formats of the public datasets."""
    directory, files = tmp_path_factory.mktemp("data"), {}
    for n, word in enumerate(WORDS):
        body, question = f"The {word} has {n} figs and gets 100.", "How many figs has it?"
        facts = {f"What is its {side} part?": f"{word}{side}" for side in ("up", "low", "in", "by")}
        gsm8k_row = {"question": f"{body} Count them.", "answer": f"{n} + 100\n#### {n + 100}"}
        rows = {
            "svamp": {"body": body, "question": question, "equation": "a + b", "answer": n + 100},
            "gsm8k_test": gsm8k_row,
            "xquad_en": {
                "title": word,
                "context": f"From {word[::-1].title()} to X{word}. "
                + " ".join(f"{SENTENCE_START} {answer}." for answer in facts.values()),
                "questions": [{"question": q, "answers": [a]} for q, a in facts.items()],
            },
            "ifeval": {
                "key": n,
                "prompt": f"Praise {word} with no comma.",
                "instruction_id_list": ["punctuation:no_comma"],
                "kwargs": [{"unused": None}],
            },
            "mt_bench": {"turns": [f"Describe {word}.", "Shorten it."]},
        }
        rows |= {f"xquad_{language}": rows["xquad_en"] for language in ("de", "es", "zh")}
        rows["workbench"] = {
            "id": n,
            "template": f"{word} {{threshold}}",
            "query": f"If {word} was {('more', 'less')[n % 2]} than 10, plot it.",
            "calls": ["analytics.create_plot.func()"][: n % 3],
            "domains": ["analytics"],
        }
        rows["tool_steps"] = {
            "id": word,
            "request": f"Weigh {word} and print its weight.",
            "tools": [
                {"name": name, "description": "", "parameters": {"item": {"description": ""}}}
                for name in ("weigh", "print")
            ],
            "gold_calls": [
                {"label": "var1", "name": "weigh", "arguments": {"item": word}},
                {"label": "var2", "name": "print", "arguments": {"item": "$var1.grams$"}},
            ],
            "flags": [],
        }
        rows["bfcl"] = {
            "id": n,
            "category": "parallel",
            "question": f"Weigh {word} and fig.",
            "functions": [{"name": "weigh", "description": "Weigh.", "parameters": BFCL_SCHEMA}],
            "ground_truth": [
                {"weigh": {"item": [item], "scale": [1, ""]}} for item in (word, "fig")
            ],
        }
        rows["gsm8k_steps"] = {
            "question": f"A {word} picks {n + 3} figs a day. How many does it pick in a fortnight?",
            "answer": str(14 * (n + 3)),
            "steps": [
                {"question": "How many does it pick in a week?", "answer": str(7 * (n + 3))},
                {"question": "How many in a fortnight?", "answer": str(14 * (n + 3))},
            ],
        }
        rows["multihop"] = {
            "question": f"Where does the owner of {word} live?",
            "answer": f"{word}ton",
            "aliases": [],
            "type": "bridge",
            "paragraphs": [
                {
                    "title": word,
                    "text": f"It is old. Mr {n} owns it. It is red.",
                    "supporting": True,
                },
                {"title": f"Mr {n}", "text": f"He lives in {word}ton.", "supporting": True},
            ],
        }
        rows["real_prompts"] = rows["structure"] = {"id": word}
        for name, row in rows.items():
            files[name] = files.get(name, "") + json.dumps(row) + "\n"
    for name, text in files.items():
        (directory / f"{name}.jsonl").write_text(text)
    return directory


@pytest.fixture(autouse=True)
def labelled_prompts(monkeypatch):
    """Replace the packaged labels, which refer to rows of the real datasets."""
    markups = {
        WORDS[0]: "<t>Name a fruit.</t>",
        WORDS[1]: "1. <t>Who wrote Faust?</t>\n2. <t>What is the capital of Peru?</t>",
        WORDS[2]: "<t1>Pick a city.</t> <t needs=1>Describe it.</t>",
        "row of another dataset": "<t>Book a table.</t>",
    }
    monkeypatch.setattr(people, "load_labelled_prompts", lambda *_: markups)
