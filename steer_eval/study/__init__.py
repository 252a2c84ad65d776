"""Whole studies from a config."""
