"""Running a plan: one lease from the pool, then its launches in turn."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from convws._args.operands import Array
from convws._core.geometry import DType
from convws._core.plan import Plan, format_bytes
from convws._core.progress import Progress, reporter
from convws._memory.pool import WorkspacePool

logger = logging.getLogger("convws")


def native_bias(bias: Array, result: DType, compute: DType) -> Array:
    """Rounded as the result is, and then as the kernels read it."""
    return np.ascontiguousarray(bias.astype(result, copy=False), compute)


def log_enlargement(plan: Plan) -> None:
    logger.info(
        "workspace enlarged to %s, the least that %s needs at batch size 1",
        format_bytes(plan.minimum_bytes),
        plan.algorithm,
    )


def run(
    plan: Plan,
    schedule: Any,
    operands: dict[str, int],
    pool: WorkspacePool,
    progress: Progress,
) -> None:
    """The caller keeps the arrays behind `operands` alive."""
    if plan.enlarged:
        log_enlargement(plan)
    if progress is None:
        with pool._workspace(plan.workspace_bytes) as workspace:
            operands["workspace"] = workspace.address
            schedule.run(operands)
    else:
        with reporter(progress) as report, pool._workspace(plan.workspace_bytes) as workspace:
            operands["workspace"] = workspace.address
            schedule.run(operands, report)


def run_in_blocks(
    plan: Plan,
    job: Callable[..., None],
    operands: tuple[Any, ...],
    pool: WorkspacePool,
    progress: Progress,
) -> None:
    if plan.enlarged:
        log_enlargement(plan)
    with reporter(progress) as report, pool._workspace(plan.workspace_bytes) as workspace:
        job(workspace, report, *operands)
