import pytest

from ata_integrations.serving.app import create_app
from tests.serving.helpers import CHAT_BODY, CHAT_PATH, create_asgi_client


@pytest.mark.parametrize(
    ("header", "status"),
    [("", 401), ("Bearer wrong", 401), (b"Bearer \xe9", 401), ("key", 401), ("bearer key", 200)],
)
async def test_api_key_protects_all_routes_except_health(tiny, header, status):
    async with create_asgi_client(create_app(tiny, "key"), "192.0.2.1") as http:
        headers = {"Authorization": header}
        assert (await http.post(CHAT_PATH, json=CHAT_BODY, headers=headers)).status_code == status
        for path in ("/v1/models", f"/v1/models/{tiny.model_id}", "/metrics", "/openapi.json"):
            assert (await http.get(path, headers=headers)).status_code == status
        assert (await http.get("/health")).status_code == 200


@pytest.mark.parametrize(
    ("peer_address", "headers", "status"),
    [
        ("::1", {"Host": "[::1]:8000"}, 200),
        ("::ffff:127.0.0.1", {"Origin": "http://localhost:3000"}, 200),
        ("192.0.2.1", {}, 403),
        ("127.0.0.1", {"Host": "rebound.example"}, 403),
        ("127.0.0.1", {"Host": "["}, 403),
        ("127.0.0.1", {"Origin": "https://page.example"}, 403),
        ("127.0.0.1", {"Origin": "null"}, 403),
    ],
)
async def test_without_api_key_only_local_requests_are_accepted(
    tiny, peer_address, headers, status
):
    async with create_asgi_client(create_app(tiny), peer_address) as http:
        assert (await http.post(CHAT_PATH, json=CHAT_BODY, headers=headers)).status_code == status


@pytest.mark.parametrize(
    "header",
    ["Forwarded", "X-Real-IP", "X-Forwarded-For", "X-Forwarded-Proto", "Via", "CF-Connecting-IP"],
)
@pytest.mark.parametrize(("api_key", "status"), [(None, 403), ("key", 200)])
async def test_proxied_request_requires_api_key(tiny, header, api_key, status):
    headers = {header: "192.0.2.1", "Authorization": "Bearer key"}
    async with create_asgi_client(create_app(tiny, api_key)) as http:
        assert (await http.post(CHAT_PATH, json=CHAT_BODY, headers=headers)).status_code == status
        assert (await http.get("/v1/models", headers=headers)).status_code == status


@pytest.mark.parametrize(
    ("argument", "valid_key"),
    [(None, "environment"), ("", "environment"), ("argument", "argument")],
)
async def test_api_key_defaults_to_environment_variable(tiny, monkeypatch, argument, valid_key):
    monkeypatch.setenv("ATA_API_KEY", "environment\n")
    async with create_asgi_client(create_app(tiny, argument)) as http:
        for key in ("environment", "argument"):
            headers = {"Authorization": f"Bearer {key}"}
            response = await http.post(CHAT_PATH, json=CHAT_BODY, headers=headers)
            assert response.status_code == (200 if key == valid_key else 401)
