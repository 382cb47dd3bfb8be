"""The executor runs a plan on any object with the `Backend` methods, without the engine."""

from ata_integrations.execution.executor import PlanExecutor
from ata_integrations.planning.planner import build_plan
from ata_integrations.protocol.outputs import TextDelta
from ata_integrations.protocol.request import Request
from tests.prompts import parse_structure


class EchoBackend:
    """Replies with the user's message. Its jobs are the messages."""

    supports_masks = False

    def count_tokens(self, text):
        return len(text.split())

    def count_prompt_tokens(self, request):
        return self.count_tokens(request.get_prompt_text())

    def generate_text(self, generation):
        yield [generation.request.user_text]
        generation.add_token([TextDelta(generation.request.user_text)], "stop")

    def classify_options(self, request, options):
        yield [options]
        return [1.0, 0.0]

    def compute_regrets(self, request, text):
        yield from ()
        return []


def test_ready_steps_are_batched_and_a_dependent_branch_waits():
    structure = parse_structure(
        "1. <t>Sing.</t>\n2. <t1>Count.</t>\n3. If <c2 needs=1>it is odd</c>, <t arm=2>stop</t>. "
        "<e3 alt=2>Otherwise</e>, <t arm=3>go on</t>."
    )
    request, events = Request(messages=[{"role": "user", "content": structure.text}]), []
    executor = PlanExecutor(build_plan(request, structure), request, EchoBackend(), events.append)
    batches = list(executor.run())
    assert batches == [["Sing.", "Count."], [("True", "False")], ["Since it is odd, stop."]]
    assert (
        "".join(delta.text for delta in events)
        == "1. Sing.\n\n2. Count.\n\n3. Since it is odd, stop."
    )
    assert [step.status for step in executor.state.steps] == ["done", "done", "done", "skipped"]
