"""Batchers, which gather single items from many callers into one call."""
