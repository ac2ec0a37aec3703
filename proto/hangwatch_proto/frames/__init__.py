"""What a frame of a stack means. The agent and the coordinator both take the answer from here."""
