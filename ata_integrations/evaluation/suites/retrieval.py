"""Queries over an index of the English XQuAD passages, or of the paragraphs of `multihop.jsonl`."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, cycle
from pathlib import Path
from random import Random
from typing import Any

from ata_integrations.evaluation.cases import Case, Check, Metrics, Split
from ata_integrations.evaluation.phrases import contains_phrase
from ata_integrations.evaluation.suites.prompt_builder import Samples, Task, TaskGroup, build_case
from ata_integrations.evaluation.suites.public import MAX_ANSWER_WORDS
from ata_integrations.evaluation.suites.splits import read_split
from ata_integrations.evaluation.suites.wordings import PARALLEL, PARALLEL_PROSE, Wording
from ata_integrations.structure.segmenter import split_sentences
from ata_integrations.utils.row_reader import read_json_rows

QUESTION_COUNT = 3
PASSAGES_PER_SEARCH = 2
_MAX_TOKENS, _MAX_ANSWER_TOKENS = 256, 40


def read_queries(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield queries in all layouts, over whole passages."""
    corpus = _describe_corpus(data / "xquad_en.jsonl", total_count=6)
    return _join_questions(data, split, PARALLEL[split], corpus, _MAX_TOKENS)


def read_prose_queries(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield queries without list labels, over single sentences."""
    corpus = _describe_corpus(data / "xquad_en.jsonl", total_count=7, sentence_count=1)
    return _join_questions(
        data, split, PARALLEL_PROSE[split], corpus, QUESTION_COUNT * _MAX_ANSWER_TOKENS
    )


def read_unanswerable(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield single questions about the articles of `split`, over an index without them."""
    articles = _read_articles(data, split)
    corpus = _describe_corpus(data / "xquad_en.jsonl", total_count=4, sentence_count=1)
    reference = corpus | {"excluded_titles": list(articles), "passages": []}
    questions = [task.text for samples in articles.values() for task, _ in samples]
    for question in random.sample(questions, len(questions)):
        checks = (Check(kind="refusal", task=question),)
        yield Case(prompt=question, checks=checks, budget=_MAX_ANSWER_TOKENS, reference=reference)


def read_multihop(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield bridge and comparison questions, over pairs of sentences."""
    corpus = _describe_corpus(data / "multihop.jsonl", total_count=4, sentence_count=2)
    rows = read_split(data, "multihop", split)
    for row in random.sample(rows, len(rows)):
        question, answers = row["question"], (row["answer"], *row["aliases"])
        passages = [paragraph["text"] for paragraph in row["paragraphs"] if paragraph["supporting"]]
        yield Case(
            prompt=question,
            checks=(Check(kind="phrase", task=question, answers=answers),),
            budget=_MAX_ANSWER_TOKENS,
            wording=row["type"],
            reference=corpus | {"passages": passages},
        )


def read_corpus(case: Case) -> tuple[str, ...]:
    """Return the texts to index for `case`: whole passages, or chunks under their title."""
    rows = [row for _, row in read_json_rows(Path(case.reference["corpus"]))]
    if not (sentence_count := case.reference.get("sentence_count")):
        return tuple(row["context"] for row in rows)
    chunks = []
    for paragraph in (each for row in rows for each in row.get("paragraphs", [row])):
        title, text = paragraph["title"], paragraph.get("text") or paragraph["context"]
        if title not in case.reference.get("excluded_titles", ()):
            groups = batched(split_sentences(text), sentence_count, strict=False)
            chunks += [f"{title}\n{text[group[0].start : group[-1].end]}" for group in groups]
    return tuple(dict.fromkeys(chunks))


def compute_metrics(case: Case, reply: str, retrieved_texts: Sequence[str]) -> Metrics:
    """Count the expected answers anywhere in `reply`, and the source passages with a hit."""
    if not (passages := case.reference["passages"]):
        return {}
    answer_count = sum(contains_phrase(reply, check.answers[0]) for check in case.checks)
    chunks = [text.rpartition("\n")[2] for text in retrieved_texts]
    passage_count = sum(any(chunk in passage for chunk in chunks) for passage in passages)
    return {
        "answer anywhere": (answer_count, len(case.checks)),
        "passage retrieved": (passage_count, len(passages)),
    }


def _describe_corpus(path: Path, **settings: int) -> dict[str, Any]:
    """`total_count` is the stock engine's `k`: about the distinct passages of all our searches.

    The checksum is part of the result key, so a changed corpus is evaluated again.
    """
    return {"corpus": str(path), "corpus_checksum": zlib.crc32(path.read_bytes()), **settings}


def _read_articles(data: Path, split: Split) -> dict[str, list[tuple[Task, str]]]:
    """Return each article's questions that have a short answer, with their passages."""
    articles: dict[str, list[tuple[Task, str]]] = defaultdict(list)
    for row in read_split(data, "xquad_en", split):
        articles[row["title"]] += [
            (Task(item["question"].strip(), item["answers"][0]), row["context"])
            for item in row["questions"]
            if len(item["answers"][0].split()) <= MAX_ANSWER_WORDS
        ]
    return articles


def _join_questions(
    data: Path, split: Split, wordings: Sequence[Wording], corpus: dict[str, Any], budget: int
) -> Samples:
    """Yield queries whose questions come from different articles; no question is reused."""
    random, articles = Random(0), _read_articles(data, split)
    for wording in cycle(wordings):
        if len(pools := [pool for pool in articles.values() if pool]) < QUESTION_COUNT:
            return
        samples = [p.pop(random.randrange(len(p))) for p in random.sample(pools, QUESTION_COUNT)]
        tasks, passages = zip(*samples, strict=True)
        case = build_case(TaskGroup("parallel", tasks, wording), random, split)
        reference = corpus | {"passages": list(passages)}
        yield case.model_copy(update={"budget": budget, "structure": None, "reference": reference})
