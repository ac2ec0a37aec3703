"""Compares the ranks' records, which are Flight Recorder's lists of their collectives.

It finds which calls belong together, and where the ranks' histories part.
"""
