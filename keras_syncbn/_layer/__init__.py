"""`BatchNormReplica`, and one training call of it."""
