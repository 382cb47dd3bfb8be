"""Incremental detokenization and stop strings."""

from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.engine.detokenizer import MAX_PENDING_TOKENS, Detokenizer
from ata_integrations.utils.stop_filter import StopFilter
from tests.engine.templates import CHAT_TEMPLATE, create_sentencepiece_template


@given(st.text(max_size=20).filter(lambda text: "\ufffd" not in text))
def test_streamed_text_has_no_partial_character(text):
    detokenizer = Detokenizer(CHAT_TEMPLATE.decode)
    chunks = [detokenizer.add_token(token) for token in CHAT_TEMPLATE.encode(text)]
    assert "".join(chunks) == text


def test_context_that_starts_inside_character_does_not_corrupt_output():
    chat_template = create_sentencepiece_template()
    detokenizer = Detokenizer(chat_template.decode, chat_template.encode("歌德")[-4:])
    assert "".join(map(detokenizer.add_token, chat_template.encode_continuation("写 a"))) == "写 a"


def test_invalid_byte_after_character_does_not_end_stream():
    chat_template = create_sentencepiece_template()
    byte_ids = chat_template.encode_continuation("歌")
    token_ids = [*byte_ids, byte_ids[0], *chat_template.encode_continuation("b")]
    text = "".join(map(Detokenizer(chat_template.decode).add_token, token_ids))
    assert text.replace("\ufffd", "") == "歌b"


def test_invalid_bytes_are_emitted_at_buffer_limit_and_on_flush():
    detokenizer, lead_byte_id = Detokenizer(CHAT_TEMPLATE.decode), CHAT_TEMPLATE.encode("歌")[0]
    text = "".join(map(detokenizer.add_token, [lead_byte_id] * (MAX_PENDING_TOKENS + 1)))
    assert (text, detokenizer.flush()) == ("\ufffd" * MAX_PENDING_TOKENS, "\ufffd")


@given(
    st.lists(st.text("abc", max_size=3)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=2),
)
def test_stop_string_is_removed_for_any_chunking(chunks, stops):
    stop_filter, output, full_text = StopFilter(stops), "", "".join(chunks)
    for chunk in chunks:
        if not stop_filter.is_stopped:
            output += stop_filter.add_text(chunk)
    output += stop_filter.flush()
    assert full_text.startswith(output) and not any(stop in output for stop in stops)
    assert output == full_text or any(full_text[len(output) :].startswith(stop) for stop in stops)
