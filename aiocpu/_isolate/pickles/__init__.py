"""How functions, items, results and errors are pickled for the other process."""
