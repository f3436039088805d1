"""Runs side by side, from their folders' small files alone."""
