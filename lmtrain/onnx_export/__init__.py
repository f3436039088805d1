"""A model as two ONNX graphs: a step, and the scores of candidates. They use only standard operators."""
