"""Prometheus metrics. No label value comes from a client."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ata_integrations.protocol.outputs import Answer

_LATENCY_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    """The metrics of one app, in a separate registry."""

    def __init__(
        self, get_pending_count: Callable[[], int], get_upload_bytes: Callable[[], int]
    ) -> None:
        self.registry = CollectorRegistry()
        gauge = partial(Gauge, registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        histogram = partial(Histogram, registry=self.registry, buckets=_LATENCY_BUCKETS)
        gauge("ata_pending_requests", "Queued or running requests.").set_function(get_pending_count)
        gauge("ata_upload_bytes", "Bytes of unfinished uploads.").set_function(get_upload_bytes)
        self.requests = counter("ata_requests", "Finished completion requests.", ["status"])
        self.first_token_seconds = histogram("ata_first_token_seconds", "Time to first token.")
        self._answer_seconds = histogram("ata_answer_seconds", "Time to the complete answer.")
        self._tokens = counter("ata_tokens", "Tokens of complete answers.", ["direction"])
        self._answers = counter("ata_answers", "Complete answers.", ["kind", "mode"])

    def record_answer(self, answer: Answer, seconds: float) -> None:
        """Record a request that produced ``answer`` after ``seconds``."""
        self._answer_seconds.observe(seconds)
        self._tokens.labels("input").inc(answer.input_tokens)
        self._tokens.labels("output").inc(answer.output_tokens)
        self._answers.labels(answer.report["kind"], answer.report["mode"]).inc()
