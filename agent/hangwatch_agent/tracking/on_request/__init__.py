"""Does the work that a person asks for: profiles, native stacks and saved stacks."""
