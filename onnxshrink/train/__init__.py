"""Training. The only package that imports torch, which comes with the extra `train`."""
