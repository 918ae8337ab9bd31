"""A runtime's settings, and where they put its workers. Pure."""
