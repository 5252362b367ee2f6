"""`net.stream()`: the rolling loop over an input with no end in sight, a few turns at a time.

endless.py    the model's graph for an input of any length, or why there is none
alignment.py  whether that graph also serves lengths that its strides do not divide
delays.py     how much input each output waits for, and how far back it looks
turns.py      that graph's turn, with the buffers that it moves through
stream.py     what a push and the finish do
"""
