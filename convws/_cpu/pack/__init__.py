"""Packing: moving tiles between the caller's arrays and blocks of scratch.

Padding, strides, layouts and dtypes end here, so that microkernels need know none of them.
"""
