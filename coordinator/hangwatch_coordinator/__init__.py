"""Draws conclusions from what agents report: job state, diagnosis, incidents, reports."""
