"""`verify`, which compares one update of a user's prepared model with stock Keras's."""
