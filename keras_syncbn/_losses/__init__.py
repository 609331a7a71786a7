"""Makes the losses of the replicas add up to the loss of one device."""
