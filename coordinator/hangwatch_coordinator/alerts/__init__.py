"""Tells people and programs when an incident opens or closes."""
