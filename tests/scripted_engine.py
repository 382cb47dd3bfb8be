"""A stub for the engine's `submit` that records requests and returns fixed replies."""

import time

from ata_integrations.protocol.outputs import Answer, TextDelta
from ata_integrations.protocol.stream import Channel, Stream


class ScriptedEngine:
    """Reply with the value of the key that occurs last in the prompt.

    A value is a text, an exception, or `None` for a stream that never produces an event.
    """

    def __init__(self, engine, monkeypatch, replies):
        self.replies = replies
        self.requests, self.prompts, self.channels = [], [], []
        monkeypatch.setattr(engine, "submit", self.submit)

    def submit(self, request, **_):
        prompt, channel = request.messages[-1].content, Channel()
        self.requests.append(request)
        self.prompts.append(prompt)
        self.channels.append(channel)
        reply = self.replies[max(self.replies, key=prompt.rfind)]
        if isinstance(reply, Exception):
            channel.send(TextDelta("So"))
            channel.send(reply)
        elif reply is not None:
            for character in reply:
                channel.send(TextDelta(character))
            report = {"kind": "none", "mode": "off", "subtasks": [], "notes": []}
            channel.send(Answer(reply, (), "stop", len(prompt), len(reply), report))
        return Stream(channel)


def wait_until_idle(engine):
    deadline = time.monotonic() + 5
    while engine.pending:
        assert time.monotonic() < deadline, "The engine is still generating."
        time.sleep(0.01)
