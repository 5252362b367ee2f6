"""Implicit im2col: the column matrix is addressed through a table of offsets, and never built.

It has four forms, named for what the lanes of a vector hold. All add an output's products in the
order of input channel and then tap, so the fastest may be taken whatever the layout or the budget.

planar.py      positions; for channels-first maps and few output channels, and in any budget
pixel.py       output channels; for channels-last data, stems, patches and small maps
depthwise.py   the channels of several groups
stencil.py     positions, with no packing; for small kernels on single planes

planning.py chooses among them, after trimming.py and swapping.py have left out products with
padding. The first three each have a planning module, which cuts them into blocks. segments.py
keeps the pixel form from the rest of the padding, pixel_products.py gives it its microkernels, and
depthwise_runs.py groups the taps of a row.

channel_dots.py runs the pixel form with lanes of input channels. Its order of sums is another, so
it is listed among the algorithms, and not among the forms.

gradient.py chooses how to compute the weight gradient: by dot_gradient.py, panel_gradient.py or
depthwise_gradient.py, or as a convolution.
"""
