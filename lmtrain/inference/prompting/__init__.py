"""Scoring and generating the text that follows a prompt."""
