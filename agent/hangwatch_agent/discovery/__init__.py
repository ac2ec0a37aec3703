"""Finds the ranks on this node, and tells them from launchers, wrappers and workers."""
