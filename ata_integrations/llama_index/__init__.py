"""The LlamaIndex model class, agent, query engine and question generator."""

from ata_integrations.llama_index.agent import ATAFunctionAgent, PlanProgress
from ata_integrations.llama_index.llm import ATA
from ata_integrations.llama_index.query_engine import ATAQueryEngine
from ata_integrations.llama_index.question_generator import ATAQuestionGenerator

__all__ = ["ATA", "ATAFunctionAgent", "ATAQueryEngine", "ATAQuestionGenerator", "PlanProgress"]
