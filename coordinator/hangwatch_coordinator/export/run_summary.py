"""A job's summary as plain data."""

from dataclasses import asdict
from typing import cast

from hangwatch_coordinator.model.documents import RunSummaryDocument
from hangwatch_coordinator.model.run_summary import RunSummary


def run_summary_document(summary: RunSummary) -> RunSummaryDocument:
    return cast(RunSummaryDocument, asdict(summary))
