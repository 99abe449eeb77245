"""What the streams that are open ask of the memory that a new request could take."""

import weakref

from halovae.runtime.execution.state import StreamState
from halovae.runtime.planning.plan import PlanRequest, RankPlan


class OpenStreams:
    """A stream keeps its bank and its chunk in flight. It takes its turn in the arena and the scratch."""

    def __init__(self) -> None:
        self._states: weakref.WeakSet[StreamState] = weakref.WeakSet()

    def add(self, state: StreamState) -> None:
        self._states.add(state)

    @property
    def plans(self) -> list[RankPlan]:
        """One for each item of each stream."""
        return [state.plan for state in self._states if state.is_open]

    def chunk_bytes(self) -> int:
        return sum(plan.chunk_bytes // plan.request.streams for plan in self.plans)

    def other_weights(self, request: PlanRequest) -> int:
        """Returns the weights that they need and the request does not, whether those are loaded now or not."""
        return max((plan.weight_bytes for plan in self.plans if plan.request.part != request.part), default=0)

    def can_go_on_beside(self, new: RankPlan, budget: int) -> bool:
        """Returns whether each could run a chunk while a new stream is open. `budget` is what the new one was given."""
        for plan in self.plans:
            weights = plan.weight_bytes if plan.request.part == new.request.part else new.weight_bytes
            if new.kept_bytes + weights + plan.activation_bytes + plan.scratch_bytes > budget:
                return False
        return True
