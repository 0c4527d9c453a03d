"""Text becomes facts: readers for what programs print when they fail."""
