"""Calling users' functions, and what those may ask of their worker."""
