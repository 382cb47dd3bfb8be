"""Tools, and the same two calls in the syntax of each template family."""


def build_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TOOLS = [
    {"name": "add", "parameters": build_object_schema(a={"type": "integer"})},
    {
        "name": "add_note",
        "parameters": build_object_schema(text={"type": "string", "maxLength": 12}),
    },
    {"name": "时间"},
]
RESULT_SCHEMA = build_object_schema(number={"type": "integer"})
ADD_ARGUMENTS, NOTE_ARGUMENTS = '{"a": 1}', '{"text": "é \\"}] \\\\"}'
CALLS = [("add", {"a": 1}), ("add_note", {"text": 'é "}] \\'})]
ADD_CALL, NOTE_CALL = (
    f'{{"name": "add", "arguments": {ADD_ARGUMENTS}}}',
    f'{{"name": "add_note", "arguments": {NOTE_ARGUMENTS}}}',
)
FALLBACK_REPLY = f"<tool_call>[{ADD_CALL}, {NOTE_CALL}]</tool_call>"
REPLIES = {
    "plain": FALLBACK_REPLY,
    "base": FALLBACK_REPLY,
    "xml": FALLBACK_REPLY,
    "tagged": f"<call>\n{ADD_CALL}\n</call>\n<call>\n{NOTE_CALL}\n</call>",
    "listed": f"[CALLS] [{ADD_CALL}, {NOTE_CALL}]",
    "named": f"[CALLS]add[ARGS]{ADD_ARGUMENTS}[CALLS]add_note[ARGS]{NOTE_ARGUMENTS}",
    "bare": ADD_CALL.replace("arguments", "parameters"),
}
