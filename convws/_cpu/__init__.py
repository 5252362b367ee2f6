"""The CPU back end: a package for each algorithm, and the kernels and schedules they share.

planning.py    a call's plan; select.py chooses its algorithm, and tuning.py times the candidates
backward.py    the backward pass; partials.py lets threads share a weight gradient
schedule.py    steps, as data; launch.py is one kernel's, with its operands.py and scratch.py
panel_tasks.py the search for tiles and blocks of panels, which two kernels share
program.py     running a schedule in parts, through the native interpreter.py
machine.py     vector registers, cache sizes and costs
precision.py   the error that a fast transform is allowed; accuracy.py is the check on it
inventory.py   every kernel, for `precompile`

implicit/, im2col/, winograd/, paired/ and fft/ are the algorithms, built from pack/, micro/ and
jit/. filters/ has the ndimage passes, and ops/ a network's other steps.
"""
