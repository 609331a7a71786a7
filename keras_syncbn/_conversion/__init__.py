"""Changes a model that exists already, and saves those changes with it."""
