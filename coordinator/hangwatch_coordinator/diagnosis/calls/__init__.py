"""Compares the ranks' recorded calls: which belong together, and where their histories part."""
