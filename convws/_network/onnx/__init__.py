"""An ONNX file as a model that can be traced. The reader of each kind of node is in `operators`.

standard.py       ONNX's messages and schemas, without importing its package
tensors.py        tensors as arrays
reading.py        the file as constants, and nodes in an order that can run
inlining.py       its functions and branches, as part of that one list of nodes
objections.py     what is invalid or unsupported in a node, whatever the input's size
folding.py        nodes whose inputs are all constants
written_sizes.py  nodes that hold the size at which the file was exported
model.py          running through the nodes, and listing those that cannot run
from_torch.py     a PyTorch module as such a file
"""
