"""Composing annotated conversations whose labels are exact by construction.

Real and model-written prompts are joined in many layouts, and inserted into templates as requests
or as data. Everything is markup; see `annotations`.
"""

import re
from collections.abc import Callable
from importlib.resources import files
from itertools import count
from pathlib import Path
from random import Random

from ata_integrations.structure.annotations import JOINT_HEADER, TAG
from ata_integrations.structure.segmenter import split_sentences
from ata_integrations.training.public_data import Split, load_labelled_prompts
from ata_integrations.utils.row_reader import read_dataset_rows

_HEADER = re.compile(r"^===(?= joint$|$)", re.MULTILINE)
_LAST_TURN = re.compile(r"\A(.*@user\n|joint\n|)", re.DOTALL)
_SLOT = re.compile(r"\{(request|list|data|passage|questions|problem)\}")
_SOLUTION_LINE = re.compile(
    r"^([^\d<\n]{8,}?)[^a-wyzA-Z\n]*<<(.*?)=(.*?)>>[\d,.]*(.*?)\.?$", re.MULTILINE
)
LONG_FILLER_SHARE = 0.3
"""With short fillers alone, the tagger ignores an instruction that is far from its data."""
_BRANCH_FILES = ("actions", "agents", "branching")
_TUNING_INTERVAL = 12
_TRAINING_ROW_COUNTS = {"gsm8k_train": 1000, "gsm8k_steps": 200, "multihop": 70, "xquad": 60}
"""The leading rows of each file that are used; the evaluation suites use the rest."""
_LAYOUTS = [("{}. ", "\n")] * 6 + [("{}. ", "\n\n")] * 2 + [("({}) ", " "), ("{}.\n", "\n\n")]
_LAYOUTS += [("", "\n"), ("", "\n"), ("", "\n\n"), ("", "\n\n"), ("", " "), ("", " ")]


class Composer:
    """Draws conversations from the material of one split."""

    def __init__(self, data_directory: Path, split: Split, seed: int = 0) -> None:
        self._random, self._ids, self._split = Random(seed), count(100), split
        self._data_directory = data_directory
        self.real = list(load_labelled_prompts(data_directory, split).values())
        self.written = load_examples("conversations", split)
        self._templates = load_examples("templates", split)
        self._problems = [_tag_last_sentence(r["question"]) for r in self._load_rows("gsm8k_train")]
        self._steps = self._load_rows("gsm8k_steps") * 3
        self._steps += [
            row
            for row in map(_derive_steps, self._load_rows("gsm8k_train"))
            if len(row["steps"]) > 1
        ]
        self._hops = [row["decomposition"] for row in self._load_rows("multihop")]
        languages = ["en"] * 5 + ["de", "es", "zh"]
        self._passages = [row for name in languages for row in self._load_rows(f"xquad_{name}")]
        real, written = (
            [
                m
                for m in pool
                if len(m) < 320 and "<g>" not in m and not m.startswith(("@", JOINT_HEADER))
            ]
            for pool in (self.real, [m for examples in self.written.values() for m in examples])
        )
        self._singles = [
            m for m in real * 2 + written if len(TAG.findall(m)) == 1 and "\n" not in m
        ]
        short_problems = [
            m for m in self._singles if len(re.findall(r"\d+", m)) > 1 and m.endswith("?</t>")
        ]
        self._problems += 3 * (short_problems + sorted(self._problems, key=len)[:150])
        self._multiples = [m for m in real * 4 + written if len(TAG.findall(m)) > 1]
        self._branches = [m for name in _BRANCH_FILES for m in self.written[name] if " arm=" in m]
        self._clauses: dict[str, list[str]] = {"t": [], "c": []}
        for tag in filter(_is_replaceable, TAG.finditer("".join(self._branches))):
            self._clauses[tag[1]].append(tag[4].rstrip(".?!"))

    def compose_conversation(self) -> str:
        """Return one conversation of a random kind."""
        weights: dict[Callable[[], str], int] = {
            lambda: self._fill_template("wrappers"): 48,
            lambda: self._fill_template("frames"): 38,
            lambda: self._fill_template("constraints"): 18,
            lambda: self._fill_template("passages"): 24,
            lambda: self._fill_template("conditions"): 5,
            self._compose_independent_list: 15,
            self._compose_steps: 9,
            self._compose_relayout: 12,
            self._compose_branch: 35,
            self._compose_hops: 1,
            lambda: self._random.choice(self._problems): 3,
        }
        return self._random.choices(list(weights), list(weights.values()))[0]()

    def add_noise(self, markup: str) -> str:
        """Sometimes add typos, or remove the punctuation. The tagger ignores case anyway."""
        draw = self._random.random()
        if draw < 0.1:
            return re.sub(r"<[^<>]*>|@\w+|^joint|([a-z])([a-z])(?=[a-z])", self._add_typo, markup)
        return re.sub(r"[,.?](?=\s|</|$)(?<!\d\.)", "", markup) if draw < 0.17 else markup

    def _add_typo(self, match: re.Match[str]) -> str:
        is_changed = match[1] and self._random.random() < 0.05
        return self._random.choice([match[2] + match[1], match[1]]) if is_changed else match[0]

    def _load_rows(self, name: str) -> list[dict]:
        row_count = _TRAINING_ROW_COUNTS.get(name, _TRAINING_ROW_COUNTS["xquad"])
        return _select_split(read_dataset_rows(self._data_directory, name)[:row_count], self._split)

    def _fill_template(self, name: str) -> str:
        choice = self._random.choice
        passage = choice(self._passages)
        sentences = split_sentences(passage["context"])
        excerpt = passage["context"][: sentences[: choice([1, 1, 2, 3, 6])][-1].end]
        questions = [f"<t>{entry['question'].strip()}</t>" for entry in passage["questions"]]
        fillers: dict[str, Callable[[], str]] = {
            "request": lambda: self._select_short(self._compose_request),
            "list": self._compose_list,
            "problem": lambda: choice(self._problems).replace("<t>", "<t99>"),
            "data": lambda: TAG.sub(r"\4", self._compose_data()),
            # A passage may itself hold rules or questions, which are data.
            "passage": lambda: choice(
                [excerpt, excerpt, f"{excerpt} {fillers['data']()}", fillers["data"]()]
            ),
            "questions": lambda: self._join_items(questions[: choice([1, 2, 2, 3, 4])]),
        }
        return _SLOT.sub(lambda slot: fillers[slot[1]](), choice(self._templates[name]))

    def _compose_list(self) -> str:
        if self._random.random() < LONG_FILLER_SHARE:
            return self._join_items(self._random.sample(self._problems, self._random.randint(2, 4)))
        composers = [self._compose_independent_list] * 5 + [self._compose_steps]
        return self._select_short(self._random.choice(composers))

    def _compose_data(self) -> str:
        """A request to wrap. A long one has a frame of its own, which is data too."""
        if self._random.random() >= LONG_FILLER_SHARE:
            return self._select_short(self._compose_request)
        name = self._random.choice(["frames"] * 4 + ["conditions"])
        while (markup := self._fill_template(name)).startswith(("@", JOINT_HEADER)):
            pass
        return markup

    def _select_short(self, compose: Callable[[], str]) -> str:
        """Prefer short fillers, so that a token budget covers more templates."""
        candidates = [compose() for _ in range(self._random.choice([1, 3, 6, 6]))]
        return min(candidates, key=lambda markup: len(TAG.sub(r"\4", markup)))

    def _compose_request(self) -> str:
        draw = self._random.random()
        if draw < 0.3:
            return self._compose_independent_list(max_count=3)
        return self._renumber_ids(
            self._random.choice(self._singles if draw < 0.33 else self._multiples)
        )

    def _compose_independent_list(self, max_count: int = 8) -> str:
        """Join unrelated requests; a few items have several linked sub-tasks of their own."""
        item_count = min(self._random.choice([2, 2, 2, 3, 3, 3, 4, 4, 5, 8]), max_count)
        problem_share = self._random.choice([0, 0, 0.3, 1, 1] if max_count > 3 else [0] * 7 + [1])
        items = []
        for _ in range(item_count):
            pool = self._multiples if self._random.random() < 0.06 else self._singles
            item = self._random.choice(
                self._problems if self._random.random() < problem_share else pool
            )
            items.append(self._renumber_ids(item))
        return self._join_items(items)

    def _compose_steps(self) -> str:
        """The steps of one word problem, with its facts first, in the first item, or in all."""
        row = self._random.choice(self._steps)
        facts = [row["question"][s.start : s.end] for s in split_sentences(row["question"])[:-1]]
        steps, items = row["steps"][:5], []
        ids = [next(self._ids) for _ in steps]
        for index, step in enumerate(steps):
            operands = re.findall(r"[\d.]+", step["expression"])
            needed = [str(ids[n]) for n in range(index) if steps[n]["answer"] in operands]
            link = f" needs={','.join(needed)}" if needed else f" refers={ids[index - 1]}"
            items.append(f"<t{ids[index]}{link * bool(index)}>{step['question']}</t>")
        if (draw := self._random.random()) < 0.3:
            return " ".join(facts) + self._random.choice(["\n", "\n\n"]) + self._join_items(items)
        for index, fact in reversed(list(enumerate(facts))):
            item_index = 0 if draw < 0.55 else min(max(index - (draw < 0.75), 0), len(items) - 1)
            items[item_index] = f"{fact} {items[item_index]}"
        return self._join_items(items)

    def _compose_hops(self) -> str:
        hops = self._random.choice([hops for hops in self._hops if hops])
        items = []
        for number, hop in enumerate(hops, 1):
            subject, _, relation = hop["question"].partition(" >> ")
            question = f"What is the {relation} of {subject}?" if relation else subject
            needed = ",".join(re.findall(r"#(\d)", question))
            question = re.sub(r"#\d", self._random.choice(["it", "that", r"\g<0>"]), question)
            items.append(f"<t{number}{f' needs={needed}' * bool(needed)}>{question}</t>")
        return self._join_items(items)

    def _compose_branch(self) -> str:
        """A conditional request with the clauses of others, so that its connectives decide."""

        def replace_clause(tag: re.Match[str]) -> str:
            if not _is_replaceable(tag):
                return tag[0]
            clause = (
                self._random.choice(self._clauses[tag[1]]) + tag[4][len(tag[4].rstrip(".?!")) :]
            )
            return f"<{tag[1]}{tag[2]}{tag[3]}>{clause}</{tag[1]}>"

        return TAG.sub(replace_clause, self._random.choice(self._branches))

    def _compose_relayout(self) -> str:
        """The sub-tasks of a prompt as a list, so that a list is no evidence of independence."""
        pool = self._random.choice([self._multiples] * 3 + [self.written["conversations"]])
        while "</c>" in (markup := self._random.choice(pool)) or "</t>" not in markup:
            pass
        first, *others = (tag for tag in TAG.finditer(markup) if tag[1] == "t")
        header, context = _LAST_TURN.split(markup[: first.start()], maxsplit=1)[1:]
        items = [context * (len(context) > 25) + first[0], *(tag[0] for tag in others)]
        return header + self._join_items(items)

    def _join_items(self, items: list[str]) -> str:
        label, separator = self._random.choice(_LAYOUTS) if len(items) > 1 else ("", "")
        return separator.join(label.format(n) + item for n, item in enumerate(items, 1))

    def _renumber_ids(self, markup: str) -> str:
        """Make the ids in ``markup`` unique among all drawn examples."""
        prefix = next(self._ids)

        def renumber_tag(tag: re.Match[str]) -> str:
            attributes = re.sub(r"\d+", lambda n: f"{prefix}{n[0]:0>9}", tag[2] + tag[3])
            return f"<{tag[1]}{attributes}>{tag[4]}</{tag[1]}>"

        return TAG.sub(renumber_tag, markup)


def load_examples(directory: str, split: Split) -> dict[str, list[str]]:
    """Return the model-written markups of ``split`` in each file of ``directory``."""
    examples = {}
    for file in sorted((files(__package__) / directory).iterdir(), key=lambda file: file.name):
        markups = [part.strip() for part in _HEADER.split(file.read_text(encoding="utf-8"))[1:]]
        examples[file.name.removesuffix(".txt")] = _select_split(markups, split)
    return examples


def _select_split[T](items: list[T], split: Split) -> list[T]:
    return [x for n, x in enumerate(items) if (n % _TUNING_INTERVAL > 0) == (split == "train")]


def _is_replaceable(tag: re.Match[str]) -> bool:
    """Whether ``tag`` is an arm or a condition, without a flag and too long to be elliptical."""
    is_clause = tag[1] == "c" or (tag[1] == "t" and " arm=" in tag[3])
    has_flag = "open" in tag[3] or "fallback" in tag[3]
    return is_clause and not has_flag and len(tag[4].split()) > (4 if tag[1] == "c" else 1)


def _derive_steps(row: dict) -> dict:
    """Turn each calculation in a word problem's solution into a question."""
    steps = [
        {
            "question": f"{match[1]} how many{match[4]}?".strip(),
            "expression": match[2],
            "answer": match[3],
        }
        for match in _SOLUTION_LINE.finditer(row["solution"])
    ]
    return row | {"steps": steps}


def _tag_last_sentence(text: str) -> str:
    start = split_sentences(text)[-1].start
    return f"{text[:start]}<t>{text[start:]}</t>"
