"""What a wrapped model does in a step: it weights the losses, and compiles its calls."""
