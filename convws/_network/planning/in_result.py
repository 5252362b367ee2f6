"""Keeping a tensor in the result's own memory, which the last stage then overwrites.

A norm near the end of a model costs a second pass through all the rest, unless its input is kept.
That input often has the result's shape, and is far too large for the budget.
"""

from collections.abc import Mapping

from convws._core.arrays import Chunks, Spec
from convws._network.building.graph import Graph, Tensor
from convws._network.operators.elementwise import Elementwise
from convws._network.operators.norms import Moments
from convws._network.operators.views import is_view
from convws._network.planning.stage import Stage
from convws._network.planning.stage_costs import TileOption
from convws._network.planning.tile_program import TileProgram


def find_held(graph: Graph, operands: Mapping[Tensor, Spec], room: float) -> Tensor | None:
    """Return the latest such tensor from which alone the result follows, through some moments."""
    result, stored = graph.outputs[0], operands[graph.outputs[0]]
    input_misses_l3 = not isinstance(stored.strides, Chunks) and stored.dtype == result.dtype
    if len(graph.outputs) > 1 or not input_misses_l3 or 2 * result.nbytes < room:
        return None
    meets_moments = False
    for step in reversed(graph.steps):
        meets_moments |= isinstance(step.operation, Moments)
        is_alike = (step.result.shape, step.result.dtype) == (result.shape, result.dtype)
        if meets_moments and is_alike and not is_view(step, graph.outputs):
            tail = graph.leading_to([result], known=[step.result])
            if [t for t in tail.sources() if t.constant is None] == [step.result]:
                return step.result
    return None


def may_overwrite(stage: Stage, option: TileOption, held: Tensor) -> bool:
    """Whether each tile of a stage that writes the result reads only its own part of `held`.

    If it rolls, `trails` must hold too.
    """
    views, later = {held}, {held}
    for step in stage.steps:
        if not later.isdisjoint(step.inputs):
            later.add(step.result)
        if is_view(step, stage.targets) and step.inputs[0] in views:
            views.add(step.result)
    if all(isinstance(s.operation, Elementwise) for s in stage.steps if s.result in later):
        return True
    last = stage.steps[-1]
    read = views.intersection(last.inputs)
    is_last_safe = not read or (read == {held} and isinstance(last.operation, Elementwise))
    return is_last_safe and option.extents == stage.shape


def trails(tile: TileProgram, held: Tensor) -> bool:
    """Whether no turn reads rows of `held` that an earlier turn has overwritten."""
    own = [tensor for tensor, (origin, _) in tile.origins.items() if origin is held]
    if tile.turn.turns == 1 or not own:
        return True
    if any(tensor in step.inputs for step in tile.turn.graph.steps for tensor in own):
        return False  # every turn reads all of it
    windows = tile.turn.windows.values()
    (written,) = (window for window in windows if window.tensor in tile.outputs)
    return all(
        (window.rows.axis, window.advance) == (written.rows.axis, written.advance)
        and window.rows.elements.start + window.advance >= written.rows.elements.stop
        for window in windows
        if window.tensor in own
    )
