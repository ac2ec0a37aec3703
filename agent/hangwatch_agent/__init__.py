"""Observes one node and reports facts. Conclusions are the coordinator's job."""
