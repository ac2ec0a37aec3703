"""An incident as one page."""

from html import escape

from hangwatch_coordinator.report.lines import Document, plain
from hangwatch_coordinator.report.text import incident_lines


def incident_html(document: Document) -> str:
    text = plain(incident_lines(document, full=True))
    return f'<!doctype html><meta charset="utf-8"><pre>{escape(text)}</pre>\n'
