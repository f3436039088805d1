"""Using a trained model: exact scores, mixtures, states and generation."""
