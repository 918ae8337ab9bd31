"""How arrays and memory maps are shared with a companion, and not copied."""
