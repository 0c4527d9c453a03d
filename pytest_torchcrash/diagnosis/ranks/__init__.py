"""Which rank the others follow from: on one host, on many, or in a log."""
