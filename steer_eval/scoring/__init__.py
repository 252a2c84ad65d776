"""Scores for generated text, and paired statistics."""
