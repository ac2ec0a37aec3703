"""Follows the waits between ranks to their roots, and judges a job that stands still."""
