"""JSON Schema support: a grammar for decoding, and a validator for the decoded value."""

from ata_integrations.formats.schema.compiler import Schema, build_arguments_schema
from ata_integrations.formats.schema.deadline import limit_cpu_time

__all__ = ["Schema", "build_arguments_schema", "limit_cpu_time"]
