"""Back-off n-gram models: Kneser-Ney estimation, ARPA files and batched lookups. Private."""
