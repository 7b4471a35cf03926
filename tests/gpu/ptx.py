"""Run a compiled kernel's PTX on CPU memory, one block after another.

Triton's interpreter runs a kernel's Python, which its compiler does not always read the same way.
This knows only the instructions that dloss's kernels compile to, and raises at any other.
"""

import ctypes
import functools
import re

import numpy as np

from tests.gpu.ptx_arithmetic import TYPES, compare, compute, decode, encode


@functools.cache
def _parse(ptx):
    """The parameters, the threads in a block, the instructions, and where each label is."""
    head, body = ptx[ptx.index(".entry") : ptx.index("$L__func_end0")].split("{", 1)
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma)\b.*", "", body, flags=re.M)
    code, labels = [], {}
    for statement in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
        statement = statement.lstrip("{} \t\n").rstrip()
        if statement.endswith(":"):
            labels[statement[:-1]] = len(code)
        elif statement and not statement.startswith(".reg"):
            guard, name, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
            operands = re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)
            operands = [re.findall(r"[^][{},\s+|]+", operand) for operand in operands]
            code.append((guard, name.split("."), operands))
    parameters = re.findall(r"\.param \.(\w+).*?(\w+_param_\d+)", head)
    return parameters, int(re.search(r"\.reqntid (\d+)", head)[1]), code, labels


class _Block:
    """An operand is a list: a vector's registers, an address's terms, or one name."""

    def __init__(self, index, blocks, threads, parameters, arrays):
        thread = np.arange(threads)
        self.lane, self.warp, self.arrays = thread % 32, thread // 32 * 32, arrays
        self.shared, self.on = np.full(2**16, 0xFF, np.uint8), None
        known = parameters | {
            "%tid.x": thread,
            "%ctaid.x": index,
            "%nctaid.x": blocks,
            "global_smem": 0,
        }
        self.registers = {name: np.full(threads, v, np.uint64) for name, v in known.items()}

    def read(self, name, kind="b64"):
        if name[0] == "!":
            return 1 - self.read(name[1:], kind)
        if name not in self.registers:  # a literal, or a register that no thread has written
            text = (
                "0xDEADBEEF"
                if name[0] not in "-0123456789"
                else re.sub("^0[fd]", "0x", name.rstrip("U"))
            )
            self.registers[name] = np.full(len(self.lane), int(text, 0) % 2**64, np.uint64)
        return decode(self.registers[name], kind)

    def write(self, name, value):
        if name != "_":
            self.registers[name] = np.where(self.on, value.astype(np.uint64), self.read(name))

    def in_matrix(self, at, i, transposed):
        """Each thread's four bytes of the i-th 8×8 matrix, whose rows eight lanes point to."""
        lane, byte = self.lane[:, None], np.arange(4)
        row, column = lane // 4, lane % 4 * 2 + byte // 2
        if transposed:
            row, column = column, row
        return at[self.warp[:, None] + 8 * i + row] + 2 * column + byte % 2

    def transfer(self, words, operands):
        loads, kind, matrices = words[0].startswith("ld"), words[-1], "m8n8" in words
        names, terms = operands if loads else reversed(operands)
        at, memory = sum(map(self.read, terms)).astype(np.int64), self.shared
        if "param" in words:
            return self.write(names[0], encode(self.read(terms[0], kind), kind))
        kind = "b32" if matrices else kind
        size = TYPES[kind].itemsize
        if "global" in words:
            used, length = at[self.on], size * len(names)
            assert not (used % length).any(), "an access is misaligned"
            holders = [(a, m) for a, m in self.arrays if a <= used.min() <= used.max() < a + len(m)]
            assert holders, "an access is out of bounds"
            at, memory = at - holders[0][0], holders[0][1]
        else:
            at &= 0xFFFFFFFF
        for i, name in enumerate(names):
            if matrices:
                places = self.in_matrix(at, i, "trans" in words)[self.on]
            else:
                places = at[self.on, None] + i * size + np.arange(size)
            if loads:
                value = np.zeros(len(at), np.uint64)
                value[self.on] = encode(memory[places].view(TYPES[kind])[:, 0], kind)
                self.write(name, value)
            else:
                memory[places] = self.read(name, kind)[self.on, None].view(np.uint8)

    def move(self, kind, targets, sources):
        """It also packs and unpacks."""
        bits = 1 if kind == "pred" else int(kind[1:])
        width = bits // len(sources)
        whole = sum((self.read(a) & 2**width - 1) << width * i for i, a in enumerate(sources))
        for i, name in enumerate(targets):
            self.write(name, whole >> bits // len(targets) * i)

    def execute(self, words, operands):
        name, kind = words[0], words[-1]
        if name in ("ld", "st", "ldmatrix", "stmatrix"):
            return self.transfer(words, operands)
        if name == "mov":
            return self.move(kind, *operands)
        targets, sources = operands[0], [operand[0] for operand in operands[1:]]
        if name == "setp":  # Two targets take the two halves of a packed pair.
            for i, target in enumerate(targets):
                pair = (decode(self.read(a) >> 16 * i, kind.removesuffix("x2")) for a in sources)
                self.write(target, compare(words[1], *pair))
        elif name == "shfl":
            lane = {"bfly": self.lane, "idx": 0}[words[2]] ^ self.read(sources[1], "s32")
            self.write(targets[0], self.read(sources[0])[self.warp + lane % 32])
        elif name == "redux":
            reduce = {"add": np.sum, "min": np.min, "max": np.max}[words[2]]
            warps = self.read(sources[0], kind).reshape(-1, 32)
            self.write(targets[0], reduce(warps, 1).repeat(32))
        else:
            self.write(targets[0], compute(words, sources, self.read))

    def run(self, code, labels):
        """The threads that are furthest behind go first, so they meet again after a branch. But
        the compiler may put a branch at the end, so a shuffle or a barrier waits for the others."""
        counters, end = np.zeros(len(self.lane), int), len(code)

        def can_go(at):
            here, words = counters == at, code[at][1]
            if words[0] == "bar" and "warp" not in words:
                return here & here.all()
            if words[0] in ("bar", "shfl", "redux", "ldmatrix", "stmatrix"):
                return (here | (counters == end)).reshape(-1, 32).all(1).repeat(32) & here
            return here

        while (at := counters.min()) < end:
            self.on = counters == at
            if not self.on.all():
                ready = ((at, can_go(at)) for at in np.unique(counters[counters < end]))
                at, self.on = next(((at, on) for at, on in ready if on.any()), (None, None))
                assert at is not None, "some threads miss a barrier or a shuffle"
            guard, words, operands = code[at]
            counters[self.on] += 1
            if guard:
                self.on &= self.read(guard, "pred") == 1
            if words[0] in ("bra", "ret"):
                counters[self.on] = labels[operands[0][0]] if operands else len(code)
            elif words[0] != "bar" and self.on.any():
                self.execute(words, operands)


def run(ptx, blocks, arguments, extents):
    """`arguments` are numbers and addresses. Only the bytes in `extents` may be touched."""
    declared, threads, code, labels = _parse(ptx)
    parameters = {
        name: np.float32(value).view(np.uint32) if kind == "f32" else value % 2**64
        for (kind, name), value in zip(declared, [*arguments, 0, 0], strict=True)  # no scratch
    }
    arrays = [
        (start, np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start)))
        for start, end in extents
    ]
    for index in reversed(range(blocks)):
        _Block(index, blocks, threads, parameters, arrays).run(code, labels)
