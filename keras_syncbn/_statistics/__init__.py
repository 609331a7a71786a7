"""What the layer and the optimizer share: moments, their format as gradients, and update rules."""
