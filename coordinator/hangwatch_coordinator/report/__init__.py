"""Turns the JSON documents into text and HTML. Nothing here reads the job's files."""
