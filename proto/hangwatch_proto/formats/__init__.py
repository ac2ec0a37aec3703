"""The one parser of each format that other programs write, for the agent and `analyze` alike.

These modules import only the standard library, since the agent runs them at every reading.
"""
