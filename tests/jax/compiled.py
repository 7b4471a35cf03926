"""What one device does in a compiled program, read from XLA's text of it."""

import math
import re
from typing import NamedTuple

_COLLECTIVE = re.compile("all-reduce|all-gather|reduce-scatter|all-to-all|collective-")


class Step(NamedTuple):
    kind: str
    results: list  # each one's bytes for an element, and shape
    operands: list
    times: int
    in_loop: bool
    text: str

    @property
    def arrays(self):
        """A collective's, at their larger end."""
        return self.operands if self.kind == "reduce-scatter" else self.results

    @property
    def bytes(self):
        return self.times * sum(size * math.prod(shape) for size, shape in self.arrays)


def _arrays(text):
    return [
        (int(bits or 8) // 8, tuple(int(n) for n in shape.split(",") if n))
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", text)
    ]


def steps(program):
    text = program.as_text()
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) .*?\{\n(.*?)^\}", text))

    def walk(name, times, in_loop):
        known = {}
        for line in bodies[name].splitlines():
            own, types, kind, rest = re.search(r"%(\S+) = (.*?) ([\w-]+)\((.*)", line).groups()
            known[own] = _arrays(types)
            operands = [a for n in re.findall(r"%([\w.-]+)", rest) for a in known.get(n, [])]
            yield Step(kind, known[own], operands, times, in_loop, rest)
            trips = int(re.search(r'trip_count":\{"n":"(\d+)', rest)[1]) if kind == "while" else 1
            for called in re.findall(r"(?:calls|body|to_apply)=%([\w.-]+)", rest):
                yield from walk(called, times * trips, in_loop or kind == "while")

    return list(walk(re.search(r"ENTRY %(\S+)", text)[1], 1, False))


def collectives(program):
    return [step for step in steps(program) if _COLLECTIVE.match(step.kind)]


def matmul_flops(program):
    def flops(step):
        axes = re.search(r"lhs_contracting_dims=\{([\d,]*)", step.text)[1].split(",")
        summed = math.prod(step.operands[0][1][int(k)] for k in axes if k)
        return 2 * step.times * summed * math.prod(step.results[0][1])

    return sum(flops(step) for step in steps(program) if step.kind == "dot")


def working_memory(program):
    return program.memory_analysis().temp_size_in_bytes
