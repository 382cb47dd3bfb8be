"""Quality evaluation: suites, methods, programmatic scoring and paired comparisons."""

from ata_integrations.evaluation.cases import Case, Check
from ata_integrations.evaluation.plot import save_plot
from ata_integrations.evaluation.results import Result, load_results
from ata_integrations.evaluation.runner import evaluate
from ata_integrations.evaluation.scoring import score_reply
from ata_integrations.evaluation.selection import load_cases
from ata_integrations.evaluation.summary import SummaryRow, summarise
from ata_integrations.evaluation.tables import markdown

__all__ = [
    "Case",
    "Check",
    "Result",
    "SummaryRow",
    "evaluate",
    "load_cases",
    "load_results",
    "markdown",
    "save_plot",
    "score_reply",
    "summarise",
]
