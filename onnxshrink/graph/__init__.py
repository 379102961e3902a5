"""The model as a graph: loading, layers, edits, costs and lowering."""
