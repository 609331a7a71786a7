"""`BatchNormReplica` and its kernels."""
