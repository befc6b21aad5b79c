"""Generates the C++ source that instantiates a kernel template and checks its arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from moe_core.arrays import get_dtype_name

Dtype = torch.dtype | None
Arguments = Mapping[str, Any]
"""The fields of a kernel's struct, in order. A tensor or None is a pointer, an int an int64, a
float a float64, a dict a nested struct, and a tuple an array."""

WARP_SIZE = 32


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    source: str
    threads: int
    shared_bytes: int
    enable_pdl: bool
    """Programmatic dependent launch: the kernel starts early, and waits for its predecessor."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def balance_workers(unit_count: int, max_workers: int) -> int:
    """Returns the fewest workers that process `unit_count` units in as few waves as possible."""
    return ceil_div(unit_count, ceil_div(unit_count, max_workers)) if unit_count else 1


class Config:
    """A C++ struct of type aliases and constants, whose names begin with k, or `template` of it."""

    def __init__(self, template: str = "", /, **members: object) -> None:
        self.template, self.members = template, members

    def declare(self, names: dict[str, str]) -> str:
        """Adds this struct and nested ones to `names`, by body, and returns its C++ name."""
        lines = []
        for name, value in self.members.items():
            if isinstance(value, Config):
                value = value.declare(names)
            elif isinstance(value, torch.dtype):
                value = get_dtype_name(value)
            elif isinstance(value, float):
                value = f"float({value!r})"
            elif isinstance(value, bool):
                value = str(value).lower()
            declaration = "static constexpr auto" if name.startswith("k") else "using"
            lines.append(f"  {declaration} {name} = {value};\n")
        name = names.setdefault("".join(lines), f"Config{len(names)}")
        return f"{self.template}<{name}>" if self.template else name


def name_members(names: str, *values: object) -> dict[str, Any]:
    """Pairs the space-separated `names` of `Config` members with `values`."""
    return dict(zip(names.split(), values, strict=True))


def create_kernel(
    name: str,
    header: str,
    threads: int,
    blocks_per_sm: int = 1,
    shared_bytes: int = 0,
    definitions: str = "",
    enable_pdl: bool = True,
    **config: Any,
) -> Kernel:
    """Instantiates the template `name`, with a register budget for `blocks_per_sm` blocks."""
    names: dict[str, str] = {}
    root = Config(kThreads=threads, **config).declare(names)
    structs = "".join(f"struct {struct} {{\n{body}}};\n" for body, struct in names.items())
    source = (
        f'#include "{header}.cuh"\n{definitions}{structs}'
        f"using Arguments = {name.title().replace('_', '')}<{root}>;\n"
        f'extern "C" __global__ void __launch_bounds__({threads}, {blocks_per_sm})\n'
        f"moe_{name}(const __grid_constant__ Arguments kernel) {{ kernel.run(); }}\n"
    )
    return Kernel(f"moe_{name}", source, threads, shared_bytes, enable_pdl)


def generate_source(kernel: Kernel, arguments: Arguments) -> str:
    """Returns `kernel.source`, with assertions that its struct has the layout of `arguments`."""
    fields = [field for name, value in arguments.items() for field in _list_fields(name, value)]
    checks = "".join(
        f"CHECK_ARGUMENT({path}, {field_type}, {8 * index});\n"
        for index, (path, field_type) in enumerate(fields)
    )
    size_check = f"CHECK_ARGUMENT_BYTES({8 * len(fields)});\n"
    return f'{kernel.source}#include "common/arguments.cuh"\n{checks}{size_check}'


def _list_fields(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _list_fields(f"{path}.{name}", member)
    elif isinstance(value, tuple):
        for index, element in enumerate(value):
            yield from _list_fields(f"{path}[{index}]", element)
    elif isinstance(value, (int, float)):
        yield path, "int64" if isinstance(value, int) else "float64"
    else:
        yield path, "pointer"
