"""Building a graph from a model.

graph.py       tensors, and the steps between them
operation.py   what a step does; `operators` has the subclasses, and weights.py a layer's weights
recording.py   the stand-in for an array, and the steps that it has been through
stand_in.py    NumPy's operators, methods and functions on it
ufuncs.py      the step that each ufunc records, and the dtypes that its operands take
model.py       a network's function, with its precision and padding; strides.py finds how much
trace.py       the graph that comes of calling that on stand-ins
simplify.py    folding and fusing steps, and choosing layouts
upsampling.py  folding a nearest upsampling into the next layer
"""
