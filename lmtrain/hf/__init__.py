"""Joins a `transformers` model's embeddings and output matrix to lmtrain's input and heads."""
