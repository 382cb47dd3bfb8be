"""Rendering of structures and results in a notebook or a terminal.

The plots are in ``ata_integrations.display.plots``, which requires the ``plot`` extra.
"""

from ata_integrations.display.results import Comparison, Result, compare, show

__all__ = ["Comparison", "Result", "compare", "show"]
