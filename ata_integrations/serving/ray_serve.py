"""The server's app as a Ray Serve application, with one engine per replica."""

from fastapi import FastAPI
from pydantic import NonNegativeFloat, PositiveInt
from ray import serve

from ata_integrations.model import LocalModel
from ata_integrations.serving import DEFAULT_MAX_PENDING
from ata_integrations.serving.access import resolve_api_key
from ata_integrations.serving.app import create_app


class Replicas(LocalModel):
    """A model's settings, the replica count, and the resources of each replica."""

    replicas: PositiveInt = 1
    cpus: NonNegativeFloat = 1
    gpus: NonNegativeFloat = 0
    max_pending: PositiveInt = DEFAULT_MAX_PENDING


def build_app(args: Replicas) -> serve.Application:
    """Return the application for ``serve.run``, the ``serve run`` command or a config file.

    The API key is read from ``ATA_API_KEY`` in this process, or else in each replica. It is not
    an argument, because Ray's dashboard displays ``args``.
    """
    api_key = resolve_api_key()

    def create_replica_app() -> FastAPI:
        args.engine.capacity = args.max_pending
        # Each scrape would reach a random replica. Ray exports its own metrics.
        return create_app(args, api_key, metrics=False)

    # The engine batches continuously, so `serve.batch` is not used.
    deployment = serve.deployment(
        name="ata",
        num_replicas=args.replicas,
        ray_actor_options={"num_cpus": args.cpus, "num_gpus": args.gpus},
        max_ongoing_requests=args.max_pending,
        # Every request passes through this queue, so it must hold as many as all replicas.
        max_queued_requests=args.replicas * args.max_pending,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
    )
    return deployment(serve.ingress(create_replica_app)()).bind()
