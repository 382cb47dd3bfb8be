import pytest

from ata_integrations.errors import RequestError
from ata_integrations.protocol.request import Message


@pytest.mark.parametrize(
    ("role", "block", "text"),
    [
        ("tool", {"type": "file", "name": "a.txt"}, '{"type": "file", "name": "a.txt"}'),
        ("tool", {"type": "json", "data": {"a": 1}}, '{"type": "json", "data": {"a": 1}}'),
        ("tool", {"text": "Tin", "score": 1}, '{"text": "Tin", "score": 1}'),
        ("user", {"type": "text-plain", "text": "Tin", "title": "Metals"}, "Metals\nTin"),
        ("user", {"type": "input_text", "text": "Tin"}, "Tin"),
    ],
)
def test_non_media_blocks_are_converted_to_text(role, block, text):
    assert Message(role=role, content=[block]).content == text


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": "AAAA"},
        {"type": "image_url", "image_url": {"url": "data:,"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA"}},
        {"type": "file", "file_id": "1"},
    ],
)
def test_media_blocks_are_rejected(role, block):
    with pytest.raises(RequestError, match=f"Only text.*{block['type']}"):
        Message(role=role, content=[block])
