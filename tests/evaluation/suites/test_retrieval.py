from llama_index.core import MockEmbedding

from ata_integrations.evaluation import evaluate, load_cases, pipelines
from ata_integrations.evaluation.methods import PIPELINES
from ata_integrations.evaluation.suites.retrieval import compute_metrics, read_corpus


def test_metrics_count_answers_and_source_passages(data_directory):
    [case] = load_cases(["xquad-retrieval"], 1, data=data_directory)
    passages = case.reference["passages"]
    assert len(set(passages)) == 3
    assert compute_metrics(case, case.checks[2].answers[0], passages[:2]) == {
        "answer anywhere": (1, 3),
        "passage retrieved": (2, 3),
    }


def test_multihop_passage_counts_once_for_any_of_its_chunks(data_directory):
    [case] = load_cases(["retrieval-multihop"], 1, data=data_directory)
    title = case.checks[0].answers[0].removesuffix("ton")
    chunks = [chunk for chunk in read_corpus(case) if chunk.startswith(f"{title}\n")]
    assert len(chunks) == 2
    assert compute_metrics(case, "", chunks)["passage retrieved"] == (1, 2)


def test_unanswerable_index_lacks_the_articles_of_the_split(data_directory):
    [case] = load_cases(["retrieval-unanswerable"], 1, data=data_directory)
    titles = {chunk.partition("\n")[0] for chunk in read_corpus(case)}
    assert titles
    assert titles.isdisjoint(case.reference["excluded_titles"])


def test_every_pipeline_retrieves_and_answers(tiny, data_directory, monkeypatch):
    [case] = load_cases(["xquad-retrieval"], 1, data=data_directory)
    corpus = tuple(case.reference["passages"][:2])  # Every search returns both passages.
    monkeypatch.setattr(pipelines, "read_corpus", lambda _: corpus)
    monkeypatch.setattr(pipelines, "_load_embedding_model", lambda: MockEmbedding(embed_dim=4))
    methods = ["direct", "auto", *PIPELINES]
    results = evaluate(tiny, [case.model_copy(update={"budget": 12})], methods)
    actual = {r.method: (bool(r.answer), r.metrics["passage retrieved"][0]) for r in results}
    # A random model cannot write the JSON that LlamaIndex's question generator parses.
    assert actual == dict.fromkeys(methods, (True, 2)) | {"sub-question-llm": (False, 0)}
