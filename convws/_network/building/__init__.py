"""Building a graph from a model.

graph.py       tensors, and the steps between them
operation.py   what a step does; `operators` has the subclasses, and weights.py a layer's weights
recording.py   the stand-in for an array, and the steps that it has been through
trace.py       NumPy's operators on the stand-in, and the graph that comes of them
simplify.py    folding and fusing steps, and choosing layouts
"""
