"""An ONNX file as a model that can be traced.

reading.py  the file, checked, with its constants as arrays
folding.py  nodes whose inputs are all constants or shapes
nodes.py    nodes that compute on the input, in terms of `primitives`
model.py    running through the graph, and listing what is not supported
"""
