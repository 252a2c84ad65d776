"""Choosing among steerings."""
