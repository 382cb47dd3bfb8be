"""Names, import paths, parameters, CLI options and JSON keys that release 0.1.0 documents.

A failure here means that a documented program or a stored file no longer works. The tests check
for supersets, so additions need no edit.
"""

import importlib
import inspect
import json
import pkgutil

import pytest
import typer
from pydantic import BaseModel

from ata_integrations import HeadProfile, LocalModel, Steering, Structure
from ata_integrations.cli import app
from tests.annotated import annotate_list

MODULE_NAMES = {
    "": "ATAError HeadProfile LocalModel Steering Structure SubTask",
    ".display": "compare show",
    ".display.attention": "trace_attention",
    ".display.plots": "plot_attention plot_heads",
    ".errors": "ATAError BusyError CutOffError DataError GenerationError PromptTooLongError "
    "RequestError StructureLimitError",
    ".evaluation": "evaluate load_cases markdown summarise",
    ".langchain": "ATALLM ATAMiddleware ChatATA StructureIdentifier create_ata_chain",
    ".llama_index": "ATA ATAFunctionAgent ATAQueryEngine ATAQuestionGenerator PlanProgress",
    ".retrieval": "Retrieval",
    ".serving.app": "create_app",
    ".serving.ray_data": "answer_dataset",
    ".serving.ray_serve": "Replicas build_app",
    ".structure": "identify",
    ".training.__main__": "",
}
MODEL_FIELDS = (
    "model tokenizer steering max_tokens temperature top_p top_k repetition_penalty seed dtype "
    "device trust_remote_code"
)
# The parameters that the docs pass by position, in order; then those passed by keyword.
PARAMETERS = {
    ":LocalModel": ("", MODEL_FIELDS),
    ":Steering": ("", "mode alpha heads profile"),
    ":Structure.from_steps": ("steps", "kind"),
    ".display:compare": ("llm prompt", ""),
    ".display:show": ("result", ""),
    ".display.attention:trace_attention": ("llm prompt", "steering"),
    ".display.plots:plot_attention": ("trace", ""),
    ".display.plots:plot_heads": ("profile", ""),
    ".evaluation:evaluate": ("llm cases methods", ""),
    ".evaluation:load_cases": ("suites", "prompts"),
    ".evaluation:summarise": ("results", ""),
    ".langchain:ATALLM": ("", f"{MODEL_FIELDS} stop timeout"),
    ".langchain:ChatATA": ("", f"{MODEL_FIELDS} stop timeout"),
    ".langchain:StructureIdentifier": ("", "method llm"),
    ".langchain:create_ata_chain": ("llm", "retriever planner"),
    ".llama_index:ATA": ("", f"{MODEL_FIELDS} system_prompt"),
    ".llama_index:ATAQueryEngine": (
        "retriever llm",
        "streaming node_postprocessors text_qa_template callback_manager",
    ),
    ".llama_index:ATAQuestionGenerator": ("selector", ""),
    ".serving.app:create_app": ("llm", "api_key"),
    ".serving.ray_data:answer_dataset": ("dataset llm", "column workers gpus"),
    ".serving.ray_serve:Replicas": ("", f"{MODEL_FIELDS} replicas cpus gpus max_pending"),
    ".structure:identify": ("text", "method"),
}
ATTRIBUTES = {
    ":LocalModel": "calibrate engine submit",
    ".langchain:ChatATA": "bind_tools calibrate engine with_structured_output",
    ".llama_index:ATA": "calibrate encode engine predict_and_call structured_predict",
}
CLI_OPTIONS = {
    "ask": "--compare --file --json",
    "bench": "--contestants --data --gguf --llama-server --model --out --repeats --rows --show",
    "calibrate": "--learn --model",
    "eval": "--by --data --dry-run --dtype --judge --method --model --plain --plot --prompts "
    "--suite",
    "identify": "",
    "serve": "--api-key --device --dtype --host --max-pending --model --port --steering",
}
GENERATED_SUITES = (
    "maths maths:2 chain:2 questions branch@3 chain-branch chain-parallel branch-parallel formats "
    "unanswerable"
)
EVALUATION_METHODS = (
    "direct auto auto:profile=none cot decomposition think-execute self-correction "
    "sample-attention pasta paper paper:alpha=1.6 paper:heads=5 no-structure no-mutual-mask "
    "no-dynamic-mask no-active-control misguided random partial-structure baselines ablations "
    "trackers"
)
METRIC_NAMES = (
    "ata_pending_requests ata_requests_total ata_answers_total ata_tokens_total "
    "ata_first_token_seconds ata_answer_seconds"
)
PROMPT = annotate_list("Name a river in Egypt.", "Name a city in Peru.")

STORED_PROFILE = {
    "format": 1,
    "model": "example",
    "fingerprint": "0123456789abcdef",
    "heads": [{"layer": 1, "head": 2, "score": 0.5, "strength": 3.0}],
    "check": {"subtasks": 8, "right_without_heads": 3, "right_with_heads": 4, "helps": False},
}
STORED_STRUCTURE = {
    "text": "If hot, swim. Else read. Be brief.",
    "root": {
        "kind": "branch",
        "children": [
            {
                "text": text,
                "start": start,
                "end": start + len(text),
                "label": None,
                "joiner": None,
                "depends_on": [],
                "way_out": False,
            }
            for text, start in [("swim.", 8), ("read.", 19)]
        ],
        "conditions": [{"text": "If hot", "start": 0, "end": 6}, None],
        "independent": False,
        "decidable": True,
    },
    "binding": {"text": "Be brief.", "start": 25, "end": 34},
    "notes": ["A note."],
}
STORED_RESULT = {
    "format": 1,
    "key": "0123456789abcdef",
    "model": "example",
    "method": "direct",
    "answer": "42",
    "cut": False,
    "input_tokens": 9,
    "output_tokens": 2,
    "seconds": 0.5,
    "report": {"kind": "none", "mode": "off", "subtasks": [], "notes": []},
    "case": {
        "prompt": "What is 12 + 30?",
        "checks": [
            {
                "kind": "number",
                "task": "What is 12 + 30?",
                "answers": ["42"],
                "rivals": [],
                "hints": "",
                "arguments": {},
            }
        ],
        "budget": 32,
        "suite": "maths",
        "family": "other",
        "split": "test",
        "wording": "",
        "labelled": False,
        "size": 1,
        "context": "",
        "structure": None,
        "history": [],
        "ideal": [],
    },
    "tracked": None,
    "judge": None,
    "verdicts": [],
}


def skip_without_ray(path):
    if ".ray_" in path:
        pytest.importorskip("ray")  # Importing Ray starts no cluster.


def resolve_name(path):
    skip_without_ray(path)
    return pkgutil.resolve_name(f"ata_integrations{path}")


def get_parameter_names(target):
    if inspect.isclass(target) and issubclass(target, BaseModel):
        return list(target.model_fields)
    function = target.__init__ if inspect.isclass(target) else target
    return [name for name in inspect.signature(function).parameters if name != "self"]


def iterate_package_functions(target):
    """Yield the package's functions in `target`: itself, or its public methods and getters."""
    if inspect.isclass(target):
        for name, member in inspect.getmembers_static(target):
            if (name == "__init__" or not name.startswith("_")) and not inspect.isclass(member):
                yield from iterate_package_functions(member)
    elif isinstance(target, property):
        yield from iterate_package_functions(target.fget)
    elif isinstance(target, classmethod | staticmethod):
        yield from iterate_package_functions(target.__func__)
    elif inspect.isfunction(target) and str(target.__module__).startswith("ata_integrations"):
        yield target


def is_json_subset(expected, actual):
    """Return whether `actual` has every key and value of `expected`, at any depth."""
    if isinstance(expected, dict):
        return all(key in actual and is_json_subset(expected[key], actual[key]) for key in expected)
    if isinstance(expected, list):
        return all(is_json_subset(*pair) for pair in zip(expected, actual, strict=True))
    return expected == actual


@pytest.mark.parametrize("path", MODULE_NAMES)
def test_module_exports_documented_names(path):
    skip_without_ray(path)
    module = importlib.import_module(f"ata_integrations{path}")
    assert [name for name in MODULE_NAMES[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize(
    "path", [f"{module}:{name}" for module, names in MODULE_NAMES.items() for name in names.split()]
)
def test_signature_of_documented_name_can_be_inspected(path):
    for function in iterate_package_functions(resolve_name(path)):
        inspect.signature(function)  # An unquoted TYPE_CHECKING-only name raises NameError.


@pytest.mark.parametrize("path", PARAMETERS)
def test_callable_accepts_documented_parameters(path):
    positional, keywords = (names.split() for names in PARAMETERS[path])
    actual = get_parameter_names(resolve_name(path))
    assert actual[: len(positional)] == positional
    assert set(keywords) <= set(actual)


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_class_has_documented_attributes(path):
    assert set(ATTRIBUTES[path].split()) <= set(dir(resolve_name(path)))


def test_errors_keep_documented_hierarchy():
    errors = {name: resolve_name(f".errors:{name}") for name in MODULE_NAMES[".errors"].split()}
    assert all(issubclass(error, errors["ATAError"]) for error in errors.values())
    assert not any(issubclass(error, ValueError) for error in errors.values())
    assert issubclass(errors["CutOffError"], errors["GenerationError"])


@pytest.mark.parametrize("mode", ["auto", "concurrent", "sequential", "paper", "off"])
def test_steering_accepts_documented_mode(mode):
    assert Steering(mode=mode).mode == LocalModel(steering=mode).steering == mode


def test_local_model_keeps_documented_defaults():
    model = LocalModel()
    assert model.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert (model.steering, model.dtype, model.device) == ("auto", "auto", "auto")
    assert (model.max_tokens, model.temperature, model.trust_remote_code) == (None, None, False)


@pytest.mark.parametrize("path", [".langchain:ChatATA", ".langchain:ATALLM", ".llama_index:ATA"])
@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"model_id": "a/b"}, {"model": "a/b"}),
        ({"model_name": "a/b", "tokenizer_name": "c/d"}, {"model": "a/b", "tokenizer": "c/d"}),
        ({"max_new_tokens": 7, "do_sample": False}, {"max_tokens": 7, "temperature": 0}),
        ({"max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"pipeline_kwargs": {"top_k": 3, "return_full_text": False}}, {"top_k": 3}),
        ({"generate_kwargs": {"top_k": 3}, "model_kwargs": {"seed": 1}}, {"top_k": 3, "seed": 1}),
        ({"device": -1, "torch_dtype": "float32"}, {"device": "cpu", "dtype": "float32"}),
        ({"device_map": "balanced", "dtype": "int8"}, {"device": "balanced", "dtype": "int8"}),
        ({"skip_prompt": True, "stream_usage": True, "strict": True}, {"steering": "auto"}),
    ],
)
def test_model_class_translates_documented_keywords(path, keywords, expected):
    model = resolve_name(path)(**keywords)
    assert {name: getattr(model, name) for name in expected} == expected


@pytest.mark.parametrize("command", CLI_OPTIONS)
def test_command_has_documented_options(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(CLI_OPTIONS[command].split()) <= {name for p in parameters for name in p.opts}


@pytest.mark.parametrize("suite", GENERATED_SUITES.split())
def test_load_cases_accepts_documented_suite(suite):
    assert resolve_name(".evaluation:load_cases")([suite], prompts=1)


@pytest.mark.parametrize("method", EVALUATION_METHODS.split())
def test_parse_methods_accepts_documented_method(method):
    assert resolve_name(".evaluation.methods:parse_methods")([method])


def test_structure_has_documented_attributes():
    structure = resolve_name(".structure:identify")(PROMPT, method="rules")
    assert (structure.text, structure.kind, structure.is_nested) == (PROMPT, "parallel", False)
    assert (structure.binding, structure.notes) == (None, ())
    assert (structure.root.independent, structure.root.decidable) == (True, True)
    assert structure.root.conditions == ()
    leaf = structure.leaves()[0]
    assert (leaf.text, leaf.label.text, leaf.depends_on) == (
        PROMPT[leaf.start : leaf.end],
        "1.",
        (),
    )


def test_report_has_documented_keys(tiny):
    report = tiny.submit(PROMPT, max_tokens=4).result().report
    assert report.keys() >= {"kind", "mode", "subtasks", "notes"}
    assert report["subtasks"][0].keys() >= {"text", "start", "end", "answer", "status"}


def test_display_results_have_documented_attributes(tiny):
    comparison = resolve_name(".display:compare")(tiny, PROMPT, max_tokens=4)
    assert isinstance(comparison.plain.text + comparison.steered.text, str)
    assert min(comparison.plain_seconds, comparison.steered_seconds) > 0
    trace = resolve_name(".display.attention:trace_attention")(tiny, PROMPT, max_tokens=4)
    assert trace.answer.report["mode"] == "sequential"
    assert tiny.engine.profile.check.helps


def test_server_has_documented_routes_and_metrics(tiny):
    from fastapi.testclient import TestClient

    server = resolve_name(".serving.app:create_app")(tiny, api_key="secret")
    client = TestClient(server, headers={"Authorization": "Bearer secret"})
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4}
    assert "ata" in client.post("/v1/chat/completions", json=body).json()
    assert "context_window" in client.get("/v1/models").json()["data"][0]
    assert client.get("/health").status_code == 200
    metrics = client.get("/metrics").text
    assert [name for name in METRIC_NAMES.split() if name not in metrics] == []


@pytest.mark.parametrize(
    ("model_class", "stored"), [(HeadProfile, STORED_PROFILE), (Structure, STORED_STRUCTURE)]
)
def test_stored_json_round_trips(model_class, stored):
    loaded = model_class.model_validate_json(json.dumps(stored))
    assert is_json_subset(stored, json.loads(loaded.model_dump_json()))


def test_stored_evaluation_result_loads_with_all_keys(tmp_path):
    path = tmp_path / "ata-eval.jsonl"
    lines = [STORED_RESULT | {"key": "removed"}, {"format": 1, "forget": ["removed"]}]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [*lines, STORED_RESULT]))
    [result] = resolve_name(".evaluation:load_results")(path)
    assert is_json_subset(STORED_RESULT | {"format": 2}, json.loads(result.model_dump_json()))
