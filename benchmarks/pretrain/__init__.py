"""Pretraining a transformer on text8, against nanochat's model and optimizer."""
