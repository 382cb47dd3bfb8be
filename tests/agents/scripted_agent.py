"""Both frameworks' real agents, on a scripted model behind a loopback server."""

import json
import threading
from itertools import count

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool, ToolException
from llama_index.core.agent.workflow import AgentWorkflow

from ata_integrations.agents import conditions, probes, tool_selection
from ata_integrations.langchain import ATAMiddleware
from ata_integrations.llama_index import ATAFunctionAgent, PlanProgress
from tests.annotated import annotate

FRAMEWORKS = ["langchain", "langchain-async", "function-agent", "agent-workflow"]
ORDER = annotate(
    "<t1>Look up order 1190.</t> If <c2 needs=1>it is late</c>, <t arm=2>cancel it</t>. "
    "<e3 alt=2>Otherwise</e>, <t arm=3>email the tracking number</t>."
)
TOOL_NAMES = {
    "look up": "look_up",
    "check whether": "look_up",
    "cancel": "cancel",
    "email": "email",
}


class ScriptedAgent:
    """Its model calls at once every tool that the last user message names, even in both arms.

    ``results[name]`` holds a tool's next results or exceptions. By default it returns "ok".
    """

    def __init__(self, server, framework):
        self.server, self.framework = server, framework
        self.results, self.calls, self.progress = {}, [], []
        self.tool_names, self.max_call_count, self.can_retry = dict(TOOL_NAMES), None, True
        self.comparison, self.needs_redirect = "Limit: none", False
        self._call_ids, self._lock = count(), threading.Lock()
        server.reply = self.create_reply

    @property
    def turns(self):
        """The requests of the agent's own turns, without the probes."""
        return [body for body in self.server.requests if not get_probe_name(body["messages"])]

    @property
    def prompts(self):
        """The user messages of the last turn."""
        return [m["content"] for m in self.turns[-1]["messages"] if m["role"] == "user"]

    @property
    def statuses(self):
        return [step["status"] for step in self.progress[-1]]

    def create_tool(self, name):
        def call_tool() -> str:
            with self._lock:
                self.calls.append(name)
            result = (self.results.get(name) or ["ok"]).pop(0)
            if isinstance(result, Exception):
                raise ToolException(f"Error: {result}")
            return result

        call_tool.__name__, call_tool.__doc__ = name, f"Run {name}."
        return call_tool

    def create_langchain_agent(self, middleware=None, **settings):
        tools = [
            StructuredTool.from_function(self.create_tool(name), handle_tool_error=True)
            for name in sorted(set(TOOL_NAMES.values()))
        ]
        model = self.server.create_langchain_model(streaming=True, stream_usage=True)
        middleware = [ATAMiddleware()] if middleware is None else middleware
        return create_agent(model, tools, middleware=middleware, **settings)

    def create_function_agent(self, tools=None, **settings):
        tools = tools or list(map(self.create_tool, sorted(set(TOOL_NAMES.values()))))
        llm = self.server.create_llama_index_model(is_function_calling_model=True)
        return ATAFunctionAgent(llm=llm, tools=tools, **settings)

    async def run(self, text):
        """Return the final reply."""
        if self.framework.startswith("langchain"):
            graph, inputs = self.create_langchain_agent(), {"messages": [text]}
            modes = ["custom", "values"]
            if self.framework == "langchain":
                events = list(graph.stream(inputs, stream_mode=modes))
            else:
                events = [event async for event in graph.astream(inputs, stream_mode=modes)]
            self.progress += [value["ata_steps"] for mode, value in events if mode == "custom"]
            return events[-1][1]["messages"][-1].text
        workflow = self.create_function_agent()
        if self.framework == "agent-workflow":
            workflow = AgentWorkflow([workflow])
        handler = workflow.run(user_msg=text)
        self.progress += [
            e.steps async for e in handler.stream_events() if isinstance(e, PlanProgress)
        ]
        return (await handler).response.content

    def create_reply(self, messages):
        if name := get_probe_name(messages):
            return self.answer_probe(name, messages[-1]["content"])
        index = max(n for n, message in enumerate(messages) if message["role"] == "user")
        results = [m["content"] for m in messages[index:] if m["role"] == "tool"]
        offered = [tool["function"]["name"] for tool in self.server.requests[-1].get("tools") or ()]
        names = [n for n in self.find_tool_names(messages[index]["content"]) if n in offered]
        if self.needs_redirect and "Call it" not in messages[index]["content"]:
            return "I cannot."
        is_open = results and (
            "running" in results[-1] or ("Error" in results[-1] and self.can_retry)
        )
        if not names and "handoff" in offered and self.find_tool_names(messages[index]["content"]):
            return [self.create_call(0, "handoff", to_agent="clerk", reason="It has the tool.")]
        if names and (is_open or not results or "is now handling" in results[-1]):
            return [self.create_call(*pair) for pair in enumerate(names[: self.max_call_count])]
        return f"Result: {results[-1] if results else 'none'}."

    def create_call(self, index, name, **arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": index, "id": f"call_{next(self._call_ids)}", "type": "function"}
        return {"tool_calls": [call | {"function": function}]}

    def find_tool_names(self, text):
        return [name for key, name in self.tool_names.items() if key in text.lower()]

    def answer_probe(self, name, question):
        facts, _, last_line = question.rpartition("\n")
        subject = last_line.partition(": ")[2]
        names = self.find_tool_names(subject)
        if name == "QUESTION" and "each" in facts:
            return conditions.PER_ITEM
        if name == "QUESTION":
            return subject.replace("it is", "Is order 1190").replace(" not", "") + "?"
        if name == "CLAUSE":
            return f"If {last_line.replace('it is', 'order 1190 is')}."
        if name == "POLARITY":
            return "No" if " not " in facts else "Yes"
        if name == "ANSWER":
            return "Yes" if "is late" in facts else "No" if "on time" in facts else "Unknown"
        if name == "COMPARISON":
            return self.comparison
        if name in ("TOOL", "CONFIRMATION"):
            names = ["look_up"] if subject.startswith("Is ") else names
            return ", ".join(n for n in names if f"{n}:" in facts) or "none"
        is_served = names and f"{names[0]}(" in facts and not facts.endswith("running")
        return "Yes" if is_served else "No"


def get_probe_name(messages):
    """Return the name of the examples that ``messages`` start with, or ``None`` for a turn."""
    return next(
        (
            name.removesuffix("_EXAMPLES")
            for name, value in (vars(probes) | vars(conditions) | vars(tool_selection)).items()
            if name.endswith("_EXAMPLES") and value[0] == messages[0]["content"]
        ),
        None,
    )
