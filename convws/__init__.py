"""Convolution and transposed convolution, inside a scratch-memory budget that the caller names."""

from convws._core import loading as _loading  # noqa: F401  (first, to import NumPy safely)

# isort: split
from convws import arena, nn
from convws._api.backward import Gradients, conv_backward, deconv_backward
from convws._api.explain import plan_conv, plan_deconv
from convws._api.functional import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    deconv,
    deconv1d,
    deconv2d,
    deconv3d,
)
from convws._api.installation import precompile, show_config
from convws._api.layers import Conv, Deconv
from convws._api.naming import publish as _publish
from convws._api.threadpoolctl import register_with_threadpoolctl as _register_with_threadpoolctl
from convws._core.plan import Plan
from convws._core.threads import get_num_threads, set_num_threads
from convws._memory import WorkspaceError
from convws._memory.pool import WorkspacePool, default_pool, set_default_pool
from convws._network import Network, WorkspaceWarning
from convws._version import __version__

__all__ = [
    "Conv",
    "Deconv",
    "Gradients",
    "Network",
    "Plan",
    "WorkspaceError",
    "WorkspacePool",
    "WorkspaceWarning",
    "__version__",
    "arena",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_backward",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deconv",
    "deconv1d",
    "deconv2d",
    "deconv3d",
    "deconv_backward",
    "default_pool",
    "get_num_threads",
    "nn",
    "plan_conv",
    "plan_deconv",
    "precompile",
    "set_default_pool",
    "set_num_threads",
    "show_config",
]

_register_with_threadpoolctl()
_publish(__name__)
