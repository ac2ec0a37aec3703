"""Follows the ranks of one job on this node, and applies the schedule to them."""
