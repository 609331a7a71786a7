"""`advise`, which measures what a split of the batch needs and what it does."""
