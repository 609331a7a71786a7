"""The parts of the two commands, `demo` and `check`."""
