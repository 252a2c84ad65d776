"""Finding candidate steerings."""
