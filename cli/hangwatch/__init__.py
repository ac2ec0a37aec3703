"""The `hangwatch` command, and the entry points that need both agent and coordinator."""
