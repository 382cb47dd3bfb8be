"""Executing a `Plan` on a `Backend`. Nothing here imports an engine or torch."""
