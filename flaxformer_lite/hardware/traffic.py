"""The bytes that a program for a GPU moves, and the least time that it takes, read from its compiled text.

Each kernel reads its operands and writes its results once, and takes the longer of that and its products.
Caches, launches, autotuning and the products inside cuDNN are left out, so this is an estimate.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_ARRAY = re.compile(r"\b(pred|b?f|[su])(\d*)\w*\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)$", re.MULTILINE)
_VIEWS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


class Rates(NamedTuple):
    """What a card can do in a second."""

    bytes: float
    half_flops: float
    float32_flops: float


class Traffic(NamedTuple):
    bytes: int
    seconds: float


class _Array(NamedTuple):
    bits: int
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Instruction:
    opcode: str
    results: list[_Array]
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,]+)", self.arguments)

    def attribute(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.attributes)) else ""


_Computation = dict[str, _Instruction]


def traffic_of(text: str, rates: Rates) -> Traffic:
    """Add up the kernels of a program. A loop of unknown length counts once."""
    kernels = list(_Program(text, rates).kernels("ENTRY"))
    return Traffic(sum(each.bytes for each in kernels), sum(each.seconds for each in kernels))


class _Program:
    def __init__(self, text: str, rates: Rates) -> None:
        self.rates, self.computations = rates, dict[str, _Computation]()
        for block in text.split("\n}"):
            if heading := re.search(r"^(?:(ENTRY) %|%(\S+) \()", block, re.MULTILINE):
                self.computations[heading[1] or heading[2]] = {
                    name: _Instruction(opcode, _arrays(results), *rest)
                    for name, results, opcode, *rest in _INSTRUCTION.findall(block)
                }

    def kernels(self, name: str) -> Iterator[Traffic]:
        computation = self.computations[name]
        for each in computation.values():
            if each.opcode == "while":
                trips = int(each.attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
                yield from list(self.kernels(each.attribute(r"body=%([^\s,]+)"))) * trips
            elif each.opcode not in _VIEWS:
                moved = self._bytes(computation, each)
                yield Traffic(moved, max(moved / self.rates.bytes, self._seconds(computation, each)))

    def _fused(self, instruction: _Instruction) -> _Computation:
        return self.computations.get(instruction.attribute(r"calls=%([^\s,]+)"), {})

    def _bytes(self, computation: _Computation, instruction: _Instruction) -> int:
        read, fused = [_size(_value(computation, x)) for x in instruction.operands], self._fused(instruction)
        written = instruction.results
        if instruction.opcode == "custom-call":  # The last of a library's several results is its workspace.
            written = written[:-1] or written
        for name, inner in fused.items():
            if inner.opcode == "parameter":
                index = int(inner.arguments)
                read[index] = min(read[index], _bytes_taken(fused, name))
        return sum(read) + _size(written)

    def _seconds(self, computation: _Computation, instruction: _Instruction) -> float:
        """Return the time of an instruction's matrix products."""
        if instruction.opcode == "fusion":
            return sum(
                self._seconds(fused, x) for fused in [self._fused(instruction)] for x in fused.values()
            )
        if instruction.opcode != "dot" and "__cublas" not in instruction.attributes:
            return 0.0
        left = _value(computation, instruction.operands[0])[0]
        axes = re.findall(r"\d+", instruction.attribute(r"lhs_contracting_dim\w*\W+([\d\", ]*)"))
        flops = 2 * math.prod(instruction.results[0].shape) * math.prod(left.shape[int(n)] for n in axes)
        return flops / (self.rates.float32_flops if left.bits > 16 else self.rates.half_flops)


def _arrays(text: str) -> list[_Array]:
    found = _ARRAY.findall(text)
    return [_Array(int(bits or 8), tuple(map(int, re.findall(r"\d+", shape)))) for _, bits, shape in found]


def _value(computation: _Computation, operand: str) -> list[_Array]:
    name, _, element = operand.partition("#")
    return [computation[name].results[int(element)]] if element else computation[name].results


def _size(arrays: list[_Array]) -> int:
    return sum(array.bits * math.prod(array.shape) for array in arrays) // 8


def _bytes_taken(fused: _Computation, name: str) -> int:
    """Count what a fusion takes of one value. Only slices and gathers take less than all of it."""

    def by(user: str, instruction: _Instruction) -> int:
        if instruction.opcode == "bitcast":
            return _bytes_taken(fused, user)
        is_part = (
            instruction.opcode in ("slice", "dynamic-slice", "gather") and instruction.operands[0] == name
        )
        return _size(instruction.results if is_part else fused[name].results)

    return sum(by(*each) for each in fused.items() if name in each[1].operands)
