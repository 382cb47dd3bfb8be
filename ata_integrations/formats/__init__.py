"""Reasoning, tool calls and structured output: prompt turns, constrained decoding and parsing."""

from ata_integrations.formats.grammar import Grammar
from ata_integrations.formats.parser import ReplyParser
from ata_integrations.formats.reply_format import FormatBuilder, ReplyFormat

__all__ = ["FormatBuilder", "Grammar", "ReplyFormat", "ReplyParser"]
