"""`Runtime.actor`. `_sched/rules/actors.py` decides whose turn it is, and `ActorThread` serves."""
