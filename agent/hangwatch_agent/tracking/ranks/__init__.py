"""Follows one rank with its children, its GPUs and its probe."""
