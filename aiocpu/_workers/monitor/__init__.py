"""The one reader of threads' clocks and states, and the diagnosis that is drawn from it."""
