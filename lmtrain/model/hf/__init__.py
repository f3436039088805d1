"""`transformers` models as lmtrain's encoder, input and head."""
