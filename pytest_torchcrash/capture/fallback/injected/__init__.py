"""The folder that the fallback puts on PYTHONPATH."""
