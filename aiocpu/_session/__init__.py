"""A runtime between its start and its close, and the mode in force."""
