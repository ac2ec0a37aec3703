"""Loads evidence from saved files: logs, stack dumps, Flight Recorder's dumps and incidents."""
