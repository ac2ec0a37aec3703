"""Starts and stops a coordinator: its engine, its gRPC server and its publisher."""
