"""What a validation found, as text and as JSON."""

from dataclasses import dataclass
from typing import Any

import msgspec
from torch import Tensor

from halovae.bundle.metrics import TOLERANCES, Metrics
from halovae.bundle.traits import PartName

# The keys of a report's setup that its text begins with, line by line.
_HEADING = (
    ("bundle", "checkpoint", "input", "date"),
    ("backend", "device", "ranks", "tiles", "strategy"),
    ("reference", "reference_class"),
)


class Diagnosis(msgspec.Struct):
    """The first stage whose result is wrong."""

    stage: str
    graph: str
    chunk: int
    lines: tuple[int, int]
    error: float
    backend_at_fault: bool
    reproduce: str | None = None  # a command

    def __str__(self) -> str:
        where = f"first divergence: {self.stage} ({self.graph}), chunk {self.chunk}, latent lines {self.lines}"
        if not self.backend_at_fault:
            return (
                f"{where}: off by {self.error:.1e}. The backend computes the graph faithfully, so the cause is in "
                "what the stage was given (halo, cache or statistics), in its weights, or in the dtype's range"
            )
        text = f"{where}: the backend is off by {self.error:.1e} from PyTorch on the same inputs"
        if self.reproduce is not None:
            text += f". To reproduce it:\n{self.reproduce}"
        return text


@dataclass
class Comparison:
    """One part's result, beside the eager model's."""

    part: PartName
    source: Tensor
    reference: Tensor
    result: Tensor | None  # None if it was not finite
    metrics: Metrics | None  # likewise
    dtype: str
    diagnosis: Diagnosis | str | None = None
    tiles: int = 1  # the bands of rank 0
    bands: int = 1  # those of all ranks

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    @property
    def passed(self) -> bool:
        return self.metrics is not None and self.metrics.within(self.tolerance)


@dataclass
class Report:
    setup: dict[str, Any]
    comparisons: list[Comparison]

    @property
    def tolerance(self) -> float:
        """That of the setup's `dtype`. An encoder may have its own."""
        return TOLERANCES[self.setup["dtype"]]

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    def to_json(self) -> str:
        parts = {
            comparison.part: {
                "passed": comparison.passed,
                "dtype": comparison.dtype,
                "tolerance": comparison.tolerance,
                "input": list(comparison.source.shape),
                "metrics": comparison.metrics,
                "diagnosis": comparison.diagnosis,
            }
            for comparison in self.comparisons
        }
        content = {"passed": self.passed, "tolerance": self.tolerance, **self.setup, "parts": parts}
        return msgspec.json.format(msgspec.json.encode(content)).decode()

    def __str__(self) -> str:
        lines = [", ".join(f"{key} {self.setup[key]}" for key in keys) for keys in _HEADING]
        if self.setup["unchecked"]:
            lines.append(f"not checked, since the reference assumes it too: {self.setup['unchecked']}")
        for comparison in self.comparisons:
            verdict = "pass" if comparison.passed else "MISS"
            shape = "x".join(map(str, comparison.source.shape[2:]))
            lines.append(f"{comparison.part}: {verdict} on {shape} in {comparison.dtype}: {_summarise(comparison)}")
            if comparison.diagnosis is not None:
                lines.append(f"  {comparison.diagnosis}")
        return "\n".join(lines)


def _summarise(comparison: Comparison) -> str:
    metrics = comparison.metrics
    if metrics is None:
        return "the result holds NaN or infinity"
    summary = (
        f"relative error {metrics.relative_error:.1e} (tolerance {comparison.tolerance:.0e}), "
        f"largest {metrics.largest_error:.1e}, worst frame {metrics.worst_frame_psnr:.1f} dB"
    )
    if metrics.border_error is not None:
        summary += f", at band borders {metrics.border_error:.1e}"
    return summary
