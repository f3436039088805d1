"""The body of a `transformers` causal model, as an encoder. Importing this package doesn't import `transformers`."""
