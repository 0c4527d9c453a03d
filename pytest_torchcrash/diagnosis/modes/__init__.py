"""The facts that rules may test, and the mode that they match."""
