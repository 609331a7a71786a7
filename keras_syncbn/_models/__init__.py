"""Tools for models that exist already."""
