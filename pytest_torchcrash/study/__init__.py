"""Runs with a question."""
