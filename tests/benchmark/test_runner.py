import psutil
import pytest

from ata_integrations.benchmark.openai_server import OpenAIServer
from ata_integrations.benchmark.results import open_timing_store
from ata_integrations.benchmark.runner import run_benchmark
from ata_integrations.benchmark.setup import Setup
from ata_integrations.errors import ATAError, DataError, RequestError


@pytest.fixture(autouse=True)
def _skip_bandwidth_probe(monkeypatch):
    monkeypatch.setattr(Setup, "measure_bandwidth", lambda _: 1e9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": ["five"]}, "no row 'five'"),
        ({"contestants": ["vLLM"]}, "no contestant 'vLLM'"),
        ({"contestants": ["llama.cpp"]}, "--gguf"),
        ({"contestants": ["url"]}, "--url"),
        ({"contestants": ["generate_batch-graphs"]}, "CUDA"),
        ({"rows": ["steering"], "contestants": ["generate"]}, "None of these"),
    ],
)
def test_invalid_selection_is_rejected_before_loading(options, message, tmp_path):
    with pytest.raises(ATAError, match=message):
        run_benchmark("no/model", tmp_path / "t", device="cpu", **{"rows": ["four"]} | options)


def test_prompt_over_the_context_window_is_rejected(tiny_model_directory, tmp_path):
    with pytest.raises(RequestError, match=r"context-16k .* context window"):
        run_benchmark(
            tiny_model_directory, tmp_path / "t", rows=["context-16k"], contestants=["generate"]
        )


def test_unrelated_output_file_is_rejected_and_unchanged(tmp_path):
    (path := tmp_path / "notes.txt").write_bytes(b"caf\xe9")
    with pytest.raises(DataError, match="is not a timing"):
        run_benchmark("random-tiny", path, rows=["plain"], contestants=["generate"])
    assert path.read_bytes() == b"caf\xe9"


def test_failure_is_stored_and_only_it_is_retried(mock_server, tmp_path):
    def run_rows(served_model):
        measured, server = [], OpenAIServer(mock_server.url, served_model, "secret")
        options = {"rows": ["prefill", "plain"], "contestants": ["url"], "repeats": 1}
        run_benchmark("random-tiny", path, server=server, on_timing=measured.append, **options)
        return [(timing.row, bool(timing.error)) for timing in measured]

    path = tmp_path / "timings.jsonl"
    mock_server.should_fail = lambda body: body["max_tokens"] == 8
    assert run_rows("a") == [("prefill", True), ("plain", False)]
    mock_server.should_fail = lambda body: False
    assert run_rows("a") == [("prefill", False)]
    assert run_rows("b") == [("prefill", False), ("plain", False)]
    failed, plain, prefill, *_ = open_timing_store(path).read_rows()
    assert "status 500" in failed.error
    assert prefill.kv_ratio > 20 * plain.kv_ratio > 0
    assert "secret" not in path.read_text()


@pytest.mark.slow
def test_run_alternates_contestants_resumes_and_stops_its_processes(tiny_model_directory, tmp_path):
    def run_contestants(repeats, *contestants):
        measured, options = [], {"rows": ["four"], "max_tokens": 6, "contestants": contestants}
        run_benchmark(
            tiny_model_directory, path, repeats=repeats, on_timing=measured.append, **options
        )
        return [timing.contestant for timing in measured]

    path = tmp_path / "timings.jsonl"
    expected_order = ["ChatATA", "generate", "generate", "ChatATA"]
    assert run_contestants(2, "ChatATA", "generate") == expected_order
    assert run_contestants(1, "ChatATA", "generate", "cli") == ["cli"]
    timings = open_timing_store(path).read_rows()
    assert all(t.cut and t.tokens and t.peak > 2**27 for t in timings)
    assert not psutil.LINUX or all(t.process_peak > 0.95 * t.peak for t in timings[:4])
    assert not [c for c in psutil.Process().children() if "spawn_main" in " ".join(c.cmdline())]
