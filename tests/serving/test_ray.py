"""Tests of ``ray_serve`` and ``ray_data``, which share one local Ray cluster.

Ray queries cloud metadata addresses on startup, so these tests run only if loopback is the only
network interface:

    unshare -rn sh -c 'ip link set lo up && pytest -m ray tests/serving/test_ray.py'
"""

import json
import os
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from ata_integrations import LocalModel
from ata_integrations.errors import DataError
from tests.serving.helpers import wait_until

BASE_URL = "http://127.0.0.1:8000"


def require_loopback_only():
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        pytest.fail(f"Ray is not started, as this process sees the interfaces {names}.\n{__doc__}")


def test_non_loopback_interface_prevents_ray_startup(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(pytest.fail.Exception, match="Ray is not started"):
        require_loopback_only()


@pytest.fixture(scope="module")
def ray():
    require_loopback_only()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("HF_HUB_OFFLINE", "1")
        import ray

        ray.init(
            address="local",
            num_cpus=4,
            include_dashboard=False,
            object_store_memory=200 * 2**20,
            _node_ip_address="127.0.0.1",
        )
        yield ray
        ray.shutdown()


def find_worker_pids(title):
    """Return the ids of this test's child processes whose command line contains ``title``."""
    pids = []
    for child in psutil.Process().children(recursive=True):
        try:
            if title in " ".join(child.cmdline()):
                pids.append(child.pid)
        except psutil.Error:
            continue
    return pids


@pytest.fixture(scope="class")
def client(ray, tiny_model_directory):
    from ray import serve

    from ata_integrations.serving.ray_serve import Replicas, build_app

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATA_API_KEY", "key")
        app = build_app(
            Replicas(model=tiny_model_directory, dtype="float32", replicas=2, max_pending=4)
        )
    serve.run(app)
    yield openai.OpenAI(base_url=f"{BASE_URL}/v1", api_key="key", max_retries=0, timeout=90)
    serve.shutdown()


@pytest.mark.ray
class TestServe:
    @pytest.fixture
    def send_request(self, client, tiny):
        """Return "answer" if the reply matches the embedded engine, or else the error type."""
        fields = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
        fields["max_tokens"] = 100
        expected = tiny.submit(**fields).result().text

        def send_request(stream):
            try:
                reply = client.chat.completions.create(model="", stream=stream, **fields)
                deltas = (
                    [chunk.choices[0].delta for chunk in reply]
                    if stream
                    else [reply.choices[0].message]
                )
            except openai.APITimeoutError:
                raise
            except openai.APIError as error:
                return type(error).__name__
            assert "".join(part.content or "" for part in deltas) == expected
            return "answer"

        return send_request

    def test_deployment_serves_app_routes(self, send_request):
        assert send_request(stream=False) == send_request(stream=True) == "answer"
        assert httpx.get(f"{BASE_URL}/v1/models").status_code == 401
        assert httpx.get(f"{BASE_URL}/health").status_code == 200
        assert httpx.get(f"{BASE_URL}/metrics").status_code == 404

    def test_overload_returns_429(self, send_request):
        with ThreadPoolExecutor(40) as pool:
            assert set(pool.map(send_request, [False] * 40)) == {"answer", "RateLimitError"}

    def test_killed_replica_is_replaced_under_load(self, send_request):
        outcomes, stop_event = [], threading.Event()

        def send_requests_until_stopped(stream):
            while not stop_event.is_set():
                outcomes.append(send_request(stream))

        def has_answer_count(min_count):
            for future in futures:
                if future.done():
                    future.result()
            return outcomes.count("answer") >= min_count

        killed_pid, _ = find_worker_pids("ServeReplica")
        with ThreadPoolExecutor(6) as pool:
            futures = [
                pool.submit(send_requests_until_stopped, stream) for stream in [False, True] * 3
            ]
            try:
                wait_until(lambda: has_answer_count(8), 90)
                os.kill(killed_pid, signal.SIGKILL)
                previous_count = outcomes.count("answer")
                wait_until(lambda: has_answer_count(previous_count + 24), 90)
            finally:
                stop_event.set()
        for future in futures:
            future.result()
        print(Counter(outcomes))
        assert set(outcomes) <= {"answer", "InternalServerError", "APIConnectionError"}

        def is_replica_replaced():
            from ray import serve

            time.sleep(0.5)
            states = serve.status().applications["default"].deployments["ata"].replica_states
            return (
                states == {"RUNNING": 2}
                and len(set(find_worker_pids("ServeReplica")) - {killed_pid}) == 2
            )

        wait_until(is_replica_replaced, 240)
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(send_request, [False, True] * 4)) == {"answer"}

    def test_stream_raises_when_replica_is_killed(self, client):
        long_text = {"name": "text", "schema": {"type": "string", "minLength": 3000}}
        stream = client.chat.completions.create(
            model="",
            messages=[{"role": "user", "content": "Hello"}],
            response_format={"type": "json_schema", "json_schema": long_text},
            stream=True,
        )
        replicas = find_worker_pids("ServeReplica")
        next(stream)
        for replica in replicas:
            os.kill(replica, signal.SIGKILL)
        with pytest.raises(openai.APIConnectionError) as error_info:
            list(stream)
        assert not isinstance(error_info.value, openai.APITimeoutError)


@pytest.mark.ray
class TestData:
    def test_each_row_is_returned_once_after_worker_is_killed(self, ray, tiny):
        from ata_integrations.serving.ray_data import answer_dataset

        prompts = [f"Say {n}." for n in range(200)]
        invalid_prompts = {7: None, 8: "", 150: "a b " * tiny.engine.context_window}
        rows = [
            {"id": n, "prompt": invalid_prompts.get(n, prompt)} for n, prompt in enumerate(prompts)
        ]
        llm = LocalModel(model=tiny.model, dtype="float32", temperature=0, max_tokens=24)
        streams = [llm.submit(prompt) for prompt in prompts]
        expected = [stream.result().text for stream in streams]
        dataset = ray.data.from_items(rows, override_num_blocks=40)

        output_rows, killed_pid = [], None
        stage = answer_dataset(dataset, llm, workers=2, batch_size=5)
        for batch in stage.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            output_rows += batch.to_pylist()
            if killed_pid is None and (busy_pids := find_worker_pids("InferenceWorker)).submit")):
                os.kill(killed_pid := busy_pids[0], signal.SIGKILL)

        assert killed_pid is not None
        assert sorted(row["id"] for row in output_rows) == list(range(200))
        for row in output_rows:
            if row["id"] in invalid_prompts:
                assert row["error"] and row["reply"] is None
            else:
                assert (row["reply"], row["error"]) == (expected[row["id"]], None)
                assert json.loads(row["ata"])["kind"] == "none"

    def test_invalid_columns_are_rejected_before_execution(self, ray, tiny):
        from ata_integrations.serving.ray_data import answer_dataset

        dataset = ray.data.from_items([{"question": "Why?", "reply": "Because."}])
        with pytest.raises(DataError, match="no column 'prompt'"):
            answer_dataset(dataset, tiny)
        with pytest.raises(DataError, match="overwrite reply"):
            answer_dataset(dataset, tiny, column="question")

    def test_model_load_error_fails_job(self, ray, tmp_path):
        from ata_integrations.serving.ray_data import answer_dataset

        dataset = ray.data.from_items([{"prompt": "Why?"}])
        with pytest.raises(Exception, match="ModelError"):
            answer_dataset(dataset, LocalModel(model=str(tmp_path))).take_all()

    def test_worker_accepts_chat_message_rows(self, tiny):
        import pyarrow as pa

        from ata_integrations.serving.ray_data import InferenceWorker

        chat = [
            {"role": "system", "content": "Hush."},
            {"role": "user", "content": "Hi", "name": "a"},
        ]
        llm = LocalModel(model=tiny.model, dtype="float32", temperature=0, max_tokens=5)
        table = pa.table({"chat": [chat, [{"role": "cat", "content": "Miaow"}]]})
        valid_row, invalid_row = InferenceWorker(llm, "chat")(table).to_pylist()
        assert valid_row["reply"] == llm.submit(chat).result().text
        assert "role" in invalid_row["error"]
