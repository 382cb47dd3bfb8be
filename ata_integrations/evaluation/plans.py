"""The `plan` method: what the default would do with a case, without generating a reply."""

from ata_integrations.evaluation.client import EvaluationClient
from ata_integrations.execution.identification import identify_request
from ata_integrations.planning.planner import build_plan


def run_planner(client: EvaluationClient) -> str:
    """Plan `client.case`, and return the plan as JSON.

    "masked" counts every plan that evaluates a condition. It is an upper bound, because the
    executor masks no arm after an unsure or implausible decision.
    """
    request = client.build_request(steering="auto")
    with client.measure_time():
        plan = build_plan(request, identify_request(request))
    client.report = {"kind": plan.structure.kind, "mode": plan.mode}
    flags = {
        "isolated": plan.has_isolation,
        "masked": plan.has_conditions,
        "isolated or masked": plan.has_isolation or plan.has_conditions,
        "structure found": plan.structure.kind != "none",
    }
    client.metrics = {name: (int(flag), 1) for name, flag in flags.items()}
    return plan.model_dump_json(include={"steps", "branches", "notes"})
