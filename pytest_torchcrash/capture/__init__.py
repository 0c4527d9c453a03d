"""A command becomes a record: the supervisor, the unwinder and the environment."""
