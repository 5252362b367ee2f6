"""Tasks cover each tile and block of channels once, in the order of a channels-first array."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

from convws._core.arrays import address
from convws._cpu.jit.compiler import kernel
from convws._cpu.jit.structs import local_table, table_at
from convws._cpu.launch import Launch
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, find_block, find_tile
from convws._cpu.program import Program
from convws._cpu.schedule import single
from convws._cpu.scratch import Scratch


class CutJob(NamedTuple):
    grid: TaskGrid
    channels: Split


@kernel
def write_corner():
    def write_corner(job: CutJob, operands: int, task: int, slot: int) -> None:
        corner = table_at(operands)[1] + 32 * task
        index, first, _ = find_block(job.channels, task)
        find_tile(job.grid, index, TaskTile(table_at(corner + 8), local_table(3)))
        table_at(corner)[0] = first

    return write_corner


def corners(grid, channels):
    """Each task's first channel, and the start of its tile on three axes."""
    found = np.full((grid.tiles * channels.blocks, 4), -1)
    launch = Launch(write_corner(), CutJob(grid, channels), ("y",), len(found), Scratch(1), 1)
    Program(single(launch)).run({"y": address(found)})
    return list(map(tuple, found.tolist()))


@pytest.mark.parametrize("outermost", range(3))
@pytest.mark.parametrize("repeats", [1, 2, 3, 6, 24])
def test_every_block_of_every_tile_is_one_task(outermost, repeats):
    grid = TaskGrid((5, 3, 8), (2, 2, 2), outermost)
    expected = product(range(0, 10, 4), range(0, 5, 2), range(0, 3, 2), range(0, 8, 2))
    assert sorted(corners(grid, Split(10, 4, repeats))) == list(expected)


def test_tasks_go_by_sample_then_by_channel_then_by_tile():
    grid = TaskGrid((4, 3, 6), (2, 1, 3), outermost=1)  # rows, samples, columns
    order = [
        (sample, channel, row, column)
        for channel, row, sample, column in corners(grid, Split(10, 4, repeats=4))
    ]
    assert order == list(product(range(3), (0, 4, 8), (0, 2), (0, 3)))
