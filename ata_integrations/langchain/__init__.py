"""LangChain models and runnables. `ATAMiddleware` also requires the `langchain` package."""

from typing import TYPE_CHECKING, Any

from ata_integrations.langchain.chain import create_ata_chain
from ata_integrations.langchain.chat import ChatATA
from ata_integrations.langchain.identifier import StructureIdentifier
from ata_integrations.langchain.llm import ATALLM

if TYPE_CHECKING:
    from ata_integrations.langchain.middleware import ATAMiddleware

__all__ = ["ATALLM", "ATAMiddleware", "ChatATA", "StructureIdentifier", "create_ata_chain"]


def __getattr__(name: str) -> Any:
    if name != "ATAMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from ata_integrations.langchain.middleware import ATAMiddleware
    except ModuleNotFoundError as error:
        message = "ATAMiddleware requires the agents extra: pip install 'ata-integrations[agents]'"
        raise ImportError(message) from error
    return ATAMiddleware
