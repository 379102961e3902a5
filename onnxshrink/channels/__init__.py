"""Channel groups: which parts of which tensors must shrink together, and making them shrink.

``tracer`` and the rule files follow every channel through the graph, ``groups`` sums up what they
found, and ``cuts`` and ``shape_cuts`` do the slicing. Nothing here knows what is worth removing.
"""
