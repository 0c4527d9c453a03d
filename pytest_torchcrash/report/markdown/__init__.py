"""Markdown for GitHub and Discourse, in which captured text stays text."""
