"""Reads the counts from Mesa's listing of a kernel."""

import re
from typing import NamedTuple

# Conversions from integers, shifts and integer multiplies.
_QUARTER_RATE = re.compile(r"[us]\d+_to_f|f_to_[us]\d+|imul|imadd|shl|shr|asr|extr|bfi|bfeil")
_INSTRUCTION = re.compile(r"^ *([0-9a-f]+): [0-9a-f]+ +(\w+) *(\S*)", re.MULTILINE)
_STATISTICS = re.compile(r"CS shader: .*?(\d+) gprs.*?(\d+) scratch, (\d+) threads")


class Counts(NamedTuple):
    instructions: float
    quarter_rate: float
    registers: int
    """In 16-bit units."""
    spilled_bytes: int
    threads: int
    """The number that a GPU core can hold with these registers."""

    @property
    def cost(self):
        return round(self.instructions + 3 * self.quarter_rate)


def count_instructions(listing, weight_count=None):
    """Counts a whole kernel or, per 64 weights, its largest innermost loop, of `weight_count`."""
    statistics = _STATISTICS.search(listing)
    code, loops = [], []
    for address, opcode, operand in _INSTRUCTION.findall(listing, endpos=statistics.start()):
        if opcode == "stop":  # The preamble follows, which runs once per dispatch.
            break
        if opcode == "jmp_any" and int(operand) < 0:
            loops.append(range(int(address, 16) + int(operand), int(address, 16) + 1))
        if opcode != "wait":
            code.append((int(address, 16), opcode))
    opcodes, scale = [opcode for _, opcode in code], 1
    if weight_count:
        innermost = (a for a in loops if not any(b != a and b[-1] in a for b in loops))
        bodies = ([opcode for address, opcode in code if address in loop] for loop in innermost)
        opcodes, scale = max(bodies, key=lambda body: body.count("ffma")), 64 / weight_count
    quarter_rate = sum(bool(_QUARTER_RATE.fullmatch(opcode)) for opcode in opcodes)
    return Counts(len(opcodes) * scale, quarter_rate * scale, *map(int, statistics.groups()))
