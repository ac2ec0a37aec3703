"""Bounds the text that comes from a job, as the parsers of its files do."""

from hangwatch_proto.formats.values import clean as clean
