"""Pipelines: the description that users build, one run of it, and its statistics."""
