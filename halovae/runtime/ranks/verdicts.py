"""What each rank reports of a chunk. The reports reach every rank, so that all raise or none."""

from enum import IntEnum

import torch
from torch import Tensor

from halovae.errors import AllocationError, MemoryLimitError, NonFiniteError, RankError, RankMemoryError
from halovae.runtime.ranks.link import Link
from halovae.runtime.ranks.notes import disagreement

_TITLE = "the gathering of a chunk"


class _Outcome(IntEnum):
    """From the best to the worst."""

    GOOD = 0
    NOT_FINITE = 1  # the backends write this value
    OUT_OF_MEMORY = 2
    BEYOND_THE_BUDGET = 3  # which another try would not mend
    FAILED = 4


def _outcome_of(failure: Exception) -> _Outcome:
    if isinstance(failure, AllocationError):
        return _Outcome.OUT_OF_MEMORY
    return _Outcome.BEYOND_THE_BUDGET if isinstance(failure, MemoryLimitError) else _Outcome.FAILED


class Report:
    """One rank's report, on the device. Filling it in does not make the host wait."""

    def __init__(self, device: torch.device) -> None:
        self.row = torch.zeros(2, dtype=torch.int32, device=device)
        self.not_finite, self.input_checksum = self.row.split(1)


class Verdict:
    """All ranks' reports of one chunk. They travel behind its work, and the host reads them when it chooses."""

    def __init__(self, link: Link, report: Report, failure: Exception | None, dtype: torch.dtype) -> None:
        self._link, self.failure, self._dtype = link, failure, dtype
        if failure is not None:
            report.not_finite.fill_(int(_outcome_of(failure)))
        self._reports = link.start_to_host(_TITLE, link.share(_TITLE, report.row))

    def wait(self) -> Tensor:
        """Waits until the device has finished the chunk, and returns the reports."""
        return self._link.arrived(self._reports)

    def ran_out_of_memory(self) -> bool:
        """Waits, and returns whether a rank has run out of memory, with nothing worse on any. All ranks agree."""
        outcomes, _ = self.wait().T.tolist()
        return max(outcomes) == _Outcome.OUT_OF_MEMORY

    def error(self) -> Exception | None:
        """Waits, and returns what this rank must raise. If it is None here, it is None on every rank."""
        outcomes, checksums = self.wait().T.tolist()
        if self.failure is not None:
            return self._link.with_rank(self.failure)
        worst = max(outcomes)
        rank = outcomes.index(worst)
        if worst in (_Outcome.OUT_OF_MEMORY, _Outcome.BEYOND_THE_BUDGET):
            return RankMemoryError(f"rank {rank} ran out of memory in a chunk")
        if worst == _Outcome.FAILED:
            return RankError(f"rank {rank} failed in a chunk")
        for other, checksum in enumerate(checksums):
            if checksum != checksums[0]:
                return disagreement(other, "input checksum", f"{checksum:08x}", f"{checksums[0]:08x}")
        if worst == _Outcome.NOT_FINITE:
            where = f" on rank {rank}" if self._link.peers else ""
            may_overflow = self._dtype == torch.float16
            advice = (
                "float16 has overflowed; export with --dtype bfloat16" if may_overflow else "check the input's scale"
            )
            return NonFiniteError(f"the result holds NaN or infinity{where}: {advice}")
        return None
