from ata_integrations import LocalModel
from ata_integrations.evaluation import evaluate, load_cases, summarise
from ata_integrations.evaluation.suites.identification import compute_metrics, get_kind_label
from ata_integrations.evaluation.suites.splits import compute_sha256
from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.builder import build_structure
from tests.evaluation.examples import make_case, write_json_lines

UNLOADABLE_MODEL = LocalModel(model="/nonexistent")


def parse_structure(markup):
    annotation = Annotation.parse(markup)
    return build_structure(annotation.text, annotation.tags)


def test_people_suite_scores_both_identifiers_without_loading_a_model(data_directory):
    cases = load_cases(["identify-people"], 2, data=data_directory)
    rows = summarise(evaluate(UNLOADABLE_MODEL, cases))
    scores = {(row.method, row.suite.removeprefix("identify-people, ")): row.score for row in rows}
    for method in ("identify-auto", "identify-rules"):
        assert (scores[method, "sub-task F1"], scores[method, "invented"]) == (100, 0)


def test_metrics_count_matched_spans_and_missed_links(data_directory):
    chain = load_cases(["identify-people"], data=data_directory)[2]
    metrics = compute_metrics(chain, parse_structure("<t>Pick a city.</t> <t>Describe it.</t>"))
    assert (metrics["kind right"], metrics["sub-task F1"]) == ((0, 1), (4, 4))
    assert (metrics["dependent linked"], metrics["independent unlinked"]) == ((0, 1), (0, 0))
    metrics = compute_metrics(chain, parse_structure("<t>Pick a city.</t> Describe it."))
    assert (metrics["recall"], metrics["found none"]) == ((0, 2), (1, 1))


def test_structure_in_a_single_task_counts_as_invented():
    case = make_case("Why? How?", reference={"kind": "none"})
    assert compute_metrics(case, parse_structure("<t>Why?</t> <t>How?</t>")) == {"invented": (1, 1)}


def test_question_with_one_conditional_arm_is_labelled_branch():
    markup = "<t1>Is it late?</t> <c2 needs=1>If so</c>, <t arm=2>say why.</t>"
    assert get_kind_label(parse_structure(markup)) == "branch"
    assert get_kind_label(parse_structure(f"{markup} <t>Name a fruit.</t>")) == "nested"


def test_held_out_rows_are_the_200_with_the_smallest_digests(tmp_path):
    ids = [str(n) for n in range(203)]
    rows = [{"id": row_id, "text": row_id, "kind": "none", "spans": []} for row_id in ids]
    write_json_lines(tmp_path / "real_labelled.jsonl", rows)
    test, tune = (
        [case.prompt for case in load_cases(["identify-held-out"], split=split, data=tmp_path)]
        for split in ("test", "tune")
    )
    assert len(test) == 200 and test + tune == sorted(ids, key=compute_sha256)


def test_wrapped_conversations_reach_the_identifier_with_their_history(data_directory, monkeypatch):
    histories = []

    def record_history(text, history, method):
        histories.append(history)
        return parse_structure(text)

    monkeypatch.setattr(
        "ata_integrations.evaluation.suites.identification.identify", record_history
    )
    cases = load_cases(["identify-wrapped"], 8, split="tune", data=data_directory)
    evaluate(UNLOADABLE_MODEL, cases, ["identify-auto"], in_flight=1)
    assert histories == [case.turns for case in cases] and any(histories)


def test_single_task_suite_has_every_dataset(data_directory):
    cases = load_cases(["identify-singles"], data=data_directory)
    assert {case.wording for case in cases} == {"GSM8K", "SVAMP", "IFEval", "XQuAD"}


def test_composed_prompts_have_one_span_per_question(data_directory):
    for case in load_cases(["identify-composed"], 12, data=data_directory):
        questions = [case.prompt[start:end] for start, end in case.reference["spans"]]
        assert [question[-1] for question in questions] == ["?"] * case.prompt.count("?")
