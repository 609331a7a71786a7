"""`wrap_optimizer`: the statistics update and gradient accumulation."""
