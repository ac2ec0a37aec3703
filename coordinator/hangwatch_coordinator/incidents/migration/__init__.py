"""Brings what earlier releases stored into today's form, as it is loaded.

Nothing else in hangwatch knows of an earlier form. The stored files are never rewritten.
"""
