"""`recompute=True`: a traced step drops most activations, and computes them again."""
