"""The tools that measure what the layers receive, and the forward pass that they share."""
