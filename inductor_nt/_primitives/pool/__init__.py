"""Pooling by softmax weights, with the scores computed from the same rows. It has no operator: the compiler finds it."""
