"""The scheduler's policies, one to a module. `dispatch` and `Scheduler` apply them."""
