"""Channel groups: which parts of which tensors must shrink together, and making them shrink.

``tracer`` follows every channel through the graph, by ``graph.axes`` or by an operator's own rule.
``groups`` sums up what it found, and ``cuts`` and ``shape_cuts`` do the slicing. Nothing here knows
what is worth removing.
"""
