"""Reading, rescoring and writing the word lattices of speech recognisers."""
