"""The parts of `fourstroke export` that are no command line."""
