"""The HTTP face of the coordinator: pages, metrics and a health check."""
