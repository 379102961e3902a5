"""The shipped example: a small Fashion-MNIST classifier and samples for compressing it."""
