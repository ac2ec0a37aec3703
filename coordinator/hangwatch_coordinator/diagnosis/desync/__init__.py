"""Finds that a running job computes wrong results: calls pair up wrongly, or are never made."""
