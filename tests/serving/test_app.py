import openai
import pytest

from tests.serving.helpers import CHAT_BODY, CHAT_PATH


def test_model_and_health_routes_respond(client, http, tiny):
    assert [model.id for model in client.models.list()] == [tiny.model_id]
    assert client.models.retrieve(tiny.model_id).context_window == tiny.engine.context_window
    assert http.get("/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="not 'gpt-4o'") as error_info:
        client.chat.completions.create(model="gpt-4o", **CHAT_BODY)
    assert error_info.value.code == "model_not_found"
    assert http.post("/v1/embeddings").json()["error"]["message"] == "Not Found."
    assert http.get(CHAT_PATH).status_code == 405
