"""Translates a PTX kernel into C, one statement for each instruction.

It knows the instructions that pynccl's kernels use, with the meaning that NVIDIA's PTX ISA gives
them, and refuses any other. A register is a uint64_t that holds bits. machine.h has the rest.
"""

import re

INTEGER, BITS, FLOAT = "[su](?:8|16|32|64)", "b(?:16|32|64)", "f(?:32|64)"
ANY = f"{INTEGER}|{BITS}|{FLOAT}|pred"
SPECIAL = re.compile(r"%(n?tid|n?ctaid)\.([xy])")
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

_instructions = []


class Unknown(Exception):
    """A line that the translator does not understand."""


def instruction(pattern):
    """The method gets the pattern's groups and then the operands, and returns C."""

    def register(method):
        _instructions.append((re.compile(pattern), method))
        return method

    return register


def bits_in(kind):
    return 8 if kind == "pred" else int(kind[1:])


def c_type(kind):
    floats = {"f32": "float", "f64": "double"}
    return floats.get(kind) or f"{'' if kind[0] == 's' else 'u'}int{bits_in(kind)}_t"


def members(operand):
    """The registers of a vector such as {%r1, %r2}, or the one operand."""
    return operand.strip("{}").split(", ")


class Translator:
    def __init__(self, ptx):
        text = re.sub(r"//.*", "", ptx)
        entry = re.fullmatch(
            r"\s*\.version \S+\s+\.target \S+\s+\.address_size 64\s+\.visible \.entry \w+\(\s*"
            r"\.param \.align \d+ \.b8 (\w+)\[(\d+)\]\s*\)\s*\{(.*)\}\s*",
            text,
            re.DOTALL,
        )
        if not entry:
            raise Unknown("expected one kernel, with one struct as its argument")
        self.argument, self.argument_bytes = entry[1], int(entry[2])
        self.lines = [" ".join(line.split()) for line in entry[3].splitlines() if line.strip()]
        self.register_kinds = {}  # such as "rd": "b64"

    def to_c(self):
        body = "\n".join(f"    {self.statement(line)}" for line in self.lines)
        return f'#include "machine.h"\n\nTHREAD\n{{\n{body}\n}}\n'

    def statement(self, line):
        if line == '.pragma "nounroll";':
            return ""
        if label := re.fullmatch(r"\$(\w+):", line):
            return f"{label[1]}:;"
        if declaration := re.fullmatch(rf"\.reg \.({ANY}) %([a-z]+)<(\d+)>;", line):
            kind, name, count = declaration.groups()
            self.register_kinds[name] = kind
            return f"REGISTERS({name}, {count});"
        if parts := re.fullmatch(r"(?:@(!?)(%\w+) )?([a-z][\w.]*) ?(.*);", line):
            negation, guard, name, rest = parts.groups()
            operands = re.findall(r"\{.*?\}|[^, ]+", rest)
            for pattern, method in _instructions:
                if known := pattern.fullmatch(name):
                    code = method(self, *known.groups(), *operands)
                    condition = f"if ({negation}{self.bits(guard)}) " if guard else ""
                    return f"{condition}{{ {code} }} /* {line} */"
        raise Unknown(line)

    # Operands

    def bits(self, operand):
        if (register := re.fullmatch(r"%([a-z]+)(\d+)", operand)) and (
            register[1] in self.register_kinds
        ):
            return f"{register[1]}[{register[2]}]"
        if special := SPECIAL.fullmatch(operand):
            return f"{special[1]}.{special[2]}"
        if re.fullmatch(r"0f[0-9A-F]{8}|0d[0-9A-F]{16}", operand):  # a float, given by its bits
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?\d+|0x[0-9a-fA-F]+", operand):
            return f"{operand}ull"
        if operand == self.argument:
            return "0"  # its address among the arguments
        raise Unknown(f"the operand {operand}")

    def value(self, operand, kind):
        if kind[0] == "f":
            return f"{kind}_of({self.bits(operand)})"
        return f"({c_type(kind)}){self.bits(operand)}"

    def address(self, operand):
        return " + ".join(self.bits(part) for part in operand.strip("[]").split("+"))

    def set_bits(self, register, bits):
        width = bits_in(self.register_kinds[re.match(r"%([a-z]+)", register)[1]])
        return f"{self.bits(register)} = (uint{width}_t)({bits});"

    def set(self, register, kind, value):
        """A signed integer is extended to the register's width."""
        convert = f"result_{kind}" if kind[0] == "f" else f"({c_type(kind)})"
        return self.set_bits(register, f"{convert}({value})")

    # Control and memory

    @instruction("ret")
    def ret(self):
        return "return;"

    @instruction(r"bra(?:\.uni)?")
    def branch(self, label):
        return f"goto {label.removeprefix('$')};"

    @instruction(rf"ld\.(global|param)(?:\.v[24])?\.({ANY})")
    def load(self, space, kind, registers, address):
        kind, registers = kind.replace("f", "b"), members(registers)
        size = len(registers) * bits_in(kind) // 8
        code = f"const {c_type(kind)} *from = load_{space}({self.address(address)}, {size}); "
        return code + " ".join(self.set(to, kind, f"from[{i}]") for i, to in enumerate(registers))

    @instruction(rf"st\.global(?:\.v[24])?\.({ANY})")
    def store(self, kind, address, values):
        values, width = members(values), bits_in(kind)
        size = len(values) * width // 8
        code = f"uint{width}_t *to = store_global({self.address(address)}, {size}); "
        return code + " ".join(f"to[{i}] = {self.bits(value)};" for i, value in enumerate(values))

    # Moving and converting

    @instruction(rf"(?:mov|cvta\.to\.global)\.({ANY})")
    def move(self, kind, targets, sources):
        """Either side may be a vector, whose first member is the low part of the other side."""
        targets, sources = members(targets), members(sources)
        width = bits_in(kind) // len(sources)
        whole = " | ".join(
            f"(uint64_t)(uint{width}_t){self.bits(part)} << {i * width}"
            for i, part in enumerate(sources)
        )
        width = bits_in(kind) // len(targets)
        return " ".join(
            self.set_bits(to, f"({whole}) >> {i * width}") for i, to in enumerate(targets)
        )

    @instruction(rf"selp\.(?:{ANY})")
    def select(self, target, yes, no, condition):
        return self.set_bits(target, f"{self.bits(condition)} ? {self.bits(yes)} : {self.bits(no)}")

    @instruction(rf"cvt\.({INTEGER})\.({INTEGER})")
    @instruction(rf"cvt\.rn\.({FLOAT})\.({INTEGER}|f64)")
    @instruction(r"cvt\.(f64)\.(f32)")
    def convert(self, new, old, target, source):
        return self.set(target, new, self.value(source, old))

    @instruction(rf"cvt\.rzi\.(s32|s64)\.({FLOAT})")
    def truncate(self, new, old, target, source):
        return self.set(target, new, f"truncated({self.value(source, old)}, {bits_in(new)})")

    # Arithmetic. Floats must say .rn, without which the driver may fuse two instructions.

    @instruction(rf"(add|sub|mul(?=\.lo)|and|or|xor)(?:\.lo)?\.({INTEGER}|{BITS}|pred)")
    def wrapping(self, name, kind, target, a, b):
        return self.set(target, kind, f"(uint64_t){self.bits(a)} {OPERATORS[name]} {self.bits(b)}")

    @instruction(rf"(add|sub|mul|div)\.rn\.({FLOAT})")
    @instruction(r"(div)\.(u32|u64)")
    def arithmetic(self, name, kind, target, a, b):
        operator = OPERATORS[name]
        return self.set(target, kind, f"{self.value(a, kind)} {operator} {self.value(b, kind)}")

    @instruction(r"mul\.wide\.([su]16|[su]32)")
    def multiply_wide(self, kind, target, a, b):
        return self.set_bits(target, f"(uint64_t){self.value(a, kind)} * {self.value(b, kind)}")

    @instruction(rf"neg\.({INTEGER})")
    def negate(self, kind, target, a):
        return self.set(target, kind, f"-{self.bits(a)}")

    @instruction(r"not\.pred")
    def invert(self, target, a):
        return self.set_bits(target, f"!{self.bits(a)}")

    @instruction(r"abs\.f32")
    def absolute(self, target, a):
        return self.set(target, "f32", f"f32_of({self.bits(a)} & 0x7fffffff)")

    @instruction(rf"(min|max)\.({INTEGER})")
    def extreme(self, name, kind, target, a, b):
        a, b = self.value(a, kind), self.value(b, kind)
        return self.set(target, kind, f"{a} {'<' if name == 'min' else '>'} {b} ? {a} : {b}")

    @instruction(rf"setp\.(eq|ne|lt|le|gt|ge)\.({INTEGER}|{BITS})")
    @instruction(rf"setp\.(eq|lt|le|gt|ge)\.({FLOAT})")  # false for NaN, as in C
    def compare(self, name, kind, target, a, b):
        operator = COMPARISONS[name]
        return self.set_bits(target, f"{self.value(a, kind)} {operator} {self.value(b, kind)}")

    @instruction(rf"setp\.neu\.({FLOAT})")  # true for NaN, as != is in C
    def differs(self, kind, target, a, b):
        return self.set_bits(target, f"{self.value(a, kind)} != {self.value(b, kind)}")

    @instruction(rf"setp\.ne\.({FLOAT})")  # false for NaN
    def is_less_or_greater(self, kind, target, a, b):
        a, b = self.value(a, kind), self.value(b, kind)
        return self.set_bits(target, f"islessgreater({a}, {b})")

    @instruction(rf"setp\.nan\.({FLOAT})")
    def either_is_nan(self, kind, target, a, b):
        return self.set_bits(target, f"isunordered({self.value(a, kind)}, {self.value(b, kind)})")

    # Bits

    @instruction(rf"(shl|shr)\.({INTEGER}|{BITS})")
    def shift(self, name, kind, target, a, count):
        function = "shift_left" if name == "shl" else f"shift_right_{kind[0].replace('b', 'u')}"
        return self.set(target, kind, f"{function}({self.value(a, kind)}, {self.bits(count)})")

    @instruction(r"(bfe\.u32|bfe\.u64|bfind\.shiftamt\.u32|brev\.b32|prmt\.b32|shf\.l\.wrap\.b32)")
    def helper(self, name, target, *operands):
        """machine.h has a function of the same name."""
        arguments = ", ".join(map(self.bits, operands))
        return self.set_bits(target, f"{name.replace('.', '_')}({arguments})")
