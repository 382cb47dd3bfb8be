import pytest

from tests.agents.scripted_agent import FRAMEWORKS, ScriptedAgent


@pytest.fixture(params=FRAMEWORKS)
def agent(request, chat_server):
    return ScriptedAgent(chat_server, request.param)
