"""Follows single processes and threads through their readings and stacks."""
