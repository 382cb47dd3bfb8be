from tests.serving.helpers import CHAT_BODY, CHAT_PATH, get_metric


def test_metrics_count_tokens_and_first_token_latencies(http):
    def get_counts():
        token_count = get_metric(http, "ata_tokens_total", direction="output")
        return token_count, get_metric(http, "ata_first_token_seconds_count")

    token_count, first_token_count = get_counts()
    usage = http.post(CHAT_PATH, json=CHAT_BODY).json()["usage"]
    assert get_counts() == (token_count + usage["completion_tokens"], first_token_count + 1)
