"""The model as a graph: reading and editing it, and the shapes of its tensors."""
