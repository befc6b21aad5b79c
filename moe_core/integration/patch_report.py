"""The result of `patch`."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class PatchReport:
    """Lists the modules that `patch` replaced and skipped. `str(report)` is a summary.

    Attributes:
        replaced: Maps the path of each replaced module to the name of its upstream class.
        skipped: Maps the path of each module that keeps its upstream code to the reason.
        notes: Sentences on what has no replacement, such as the decoder layers of other families.

    Example:
        >>> print(PatchReport({"layers.0.mlp": "SwitchGLU"}, {"layers.1.mlp": "it is sharded"}))
        Replaced 1 SwitchGLU.
        Skipped layers.1.mlp: it is sharded.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = (f"{count} {name}" for name, count in Counter(self.replaced.values()).items())
        lines = [f"Replaced {', '.join(counts) or 'nothing'}."]
        for reason, count in Counter(self.skipped.values()).items():
            first_path = next(path for path, other in self.skipped.items() if other == reason)
            remainder = f" and {count - 1} more" if count > 1 else ""
            lines.append(f"Skipped {first_path}{remainder}: {reason}.")
        return "\n".join(lines + self.notes)
