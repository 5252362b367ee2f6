"""The implementation of `convws.compat.torch`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "convws.compat.torch needs PyTorch, which is not installed; install torch, "
        "or call convws.conv on NumPy arrays",
        name="torch",
    ) from error
