"""Diagnoses what was saved earlier: py-spy dumps and incidents."""
