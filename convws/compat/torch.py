"""Drop-ins for the convolutions of `torch.nn.functional`, with autograd and a workspace budget."""

from convws._api.naming import publish as _publish
from convws.compat._torch.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]

_publish(__name__)
