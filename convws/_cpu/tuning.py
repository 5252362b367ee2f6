"""`algorithm="tune"`: time the candidates once, and remember the winner."""

import time
from collections.abc import Callable, Hashable
from typing import Any

_MOST_REMEMBERED = 4096
_ROUNDS, _ENOUGH_SECONDS = 3, 0.2
MAX_SLOWDOWN = 8  # a candidate predicted to be this many times slower than the best is not timed

winners: dict[Hashable, str] = {}


class UntunedError(ValueError):
    """Planning needs timings. A call catches this, and asks it for the `fastest_candidate`."""

    def __init__(self, key: Hashable, candidates: dict[str, Any]) -> None:
        super().__init__(
            "algorithm 'tune' has no plan before it has run; make the call once, or plan 'auto'"
        )
        self._key, self._candidates = key, candidates

    def fastest_candidate(self, attempt: Callable[[Any], object]) -> Any:
        """Run each candidate through `attempt`, and return the fastest."""
        seconds = dict.fromkeys(self._candidates, float("inf"))
        if len(seconds) > 1:
            for call in self._candidates.values():
                attempt(call)  # compiles, and warms the caches
            for _ in range(_ROUNDS):
                for name, call in self._candidates.items():
                    start = time.perf_counter()
                    attempt(call)
                    seconds[name] = min(seconds[name], time.perf_counter() - start)
                if min(seconds.values()) > _ENOUGH_SECONDS:
                    break
        if len(winners) >= _MOST_REMEMBERED:
            winners.clear()
        fastest = min(seconds, key=seconds.__getitem__)
        return self._candidates[winners.setdefault(self._key, fastest)]
