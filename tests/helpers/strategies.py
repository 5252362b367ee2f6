"""Hypothesis strategies for valid problems and budgets. conftest.py fixes the seed."""

import math

from hypothesis import strategies as st

import reference
from problems import conv, deconv

RANKS = (1, 2, 3, 4)
MODES = st.sampled_from(list(reference.NUMPY_PAD_MODES))

# Limits shrink with the rank, to keep the reference quick.
MAX_SIZE = {1: 70, 2: 19, 3: 7, 4: 4}
MAX_KERNEL = {1: 9, 2: 5, 3: 3, 4: 2}
MAX_STEP = {1: 5, 2: 3, 3: 3, 4: 2}
MAX_CHANNELS = {1: 19, 2: 9, 3: 5, 4: 3}

ranks = st.sampled_from(RANKS)
budgets_mb = st.sampled_from([0, 0.002, 0.01, 0.05, 0.3, 2, 1024, math.inf])


def problems(operation, ranks=ranks):
    return ranks.flatmap({"conv": conv_problems, "deconv": deconv_problems}[operation])


def per_axis(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def paddings(rank, names):
    width = st.integers(0, MAX_KERNEL[rank] + 1)
    axis = width | st.tuples(width, width)
    return st.sampled_from(names) | width | st.lists(axis, min_size=rank, max_size=rank)


@st.composite
def counts(draw, rank):
    """The batch size, the groups, and the input and output channels of a group."""
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    channels = st.integers(1, MAX_CHANNELS[rank] // groups)
    return draw(st.integers(1, 4)), groups, draw(channels), draw(channels)


@st.composite
def taps(draw, rank):
    """Kernel, stride and dilation, and the elements that the dilated kernel spans."""
    kernel = draw(per_axis(rank, 1, MAX_KERNEL[rank]))
    stride = draw(st.just((1,) * rank) | per_axis(rank, 1, MAX_STEP[rank]))
    dilation = draw(st.just((1,) * rank) | per_axis(rank, 1, MAX_STEP[rank]))
    return kernel, stride, dilation, [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]


@st.composite
def conv_problems(draw, rank):
    batch, groups, inputs, outputs = draw(counts(rank))
    kernel, stride, dilation, spans = draw(taps(rank))
    padding = draw(paddings(rank, ["valid", "same", "same_lower", "full", "causal"]))

    sizes = []
    for pad, span, step in zip(reference.per_axis(padding, rank), spans, stride):
        smallest = max(span - sum(reference.conv_pads(pad, 1, span, step)), 1)
        sizes.append(smallest + draw(st.integers(0, MAX_SIZE[rank])))

    return conv(
        (batch, groups * inputs, *sizes),
        (groups * outputs, inputs, *kernel),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=draw(st.just("zeros") | MODES | st.tuples(*[MODES] * rank)),
    )


@st.composite
def deconv_problems(draw, rank):
    batch, groups, inputs, outputs = draw(counts(rank))
    kernel, stride, dilation, spans = draw(taps(rank))
    padding = draw(paddings(rank, ["valid", "same", "same_lower"]))
    same = padding in ("same", "same_lower")

    sizes, output_padding, output_size = [], [], []
    for pad, span, step, gap in zip(reference.per_axis(padding, rank), spans, stride, dilation):
        cropped = 0 if isinstance(pad, str) else sum(reference.before_and_after(pad))
        smallest = 1 + max(math.ceil((cropped + 1 - span) / step), 0)
        size = smallest + draw(st.integers(0, MAX_SIZE[rank] // 2))
        extra = draw(st.integers(0, max(step, gap) - 1))
        sizes.append(size)
        output_padding.append(extra)
        if same:
            output_size.append(size * step - extra % step)
        else:
            output_size.append((size - 1) * step + span - cropped + extra)

    ending = st.sampled_from([{}, {"output_padding": output_padding}, {"output_size": output_size}])
    return deconv(
        (batch, groups * inputs, *sizes),
        (groups * inputs, outputs, *kernel),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        **draw(ending),
    )
