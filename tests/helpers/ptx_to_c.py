"""Translates one PTX kernel into C for ptx_runtime.h, statement by statement.

Anything not listed here raises NotImplementedError: calls, atomics, warp operations, dynamic
shared memory, and approximate or flush-to-zero arithmetic. Products and sums that ptxas is free
to fuse are rounded separately.
"""

import re
from typing import NamedTuple

import numpy as np

TYPE = re.compile(r"pred|[bsu](8|16|32|64)|f(16|32|64)")
VARIABLE = re.compile(r"\.(global|shared|local|const) \.align (\d+) \.b8\s+(\S+)\[(\d+)\]([^;]*);")
VARIABLE_SPACING = 2**24  # so that an overrun of one variable does not land in the next

# {0}, {1}, ... are the sources. s128 holds any operand, signed or not, and any product's bits.
ANY_TYPE = {"mov": "{0}", "selp": "{2} ? {0} : {1}", "add": "{0} + {1}", "sub": "{0} - {1}"}
INTEGER = ANY_TYPE | {
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "mul.lo": "{0} * {1}",
    "mul.hi": "(s128){0} * {1} >> {bits}",
    "mul.wide": "(s128){0} * {1}",
    "mad.lo": "{0} * {1} + {2}",
    "mad.hi": "((s128){0} * {1} >> {bits}) + {2}",
    "mad.wide": "(s128){0} * {1} + {2}",
    "div": "{1} ? (s128){0} / {1} : -1",  # on a GPU, dividing by zero gives junk but no trap
    "rem": "{1} ? (s128){0} % {1} : -1",
    "not": "~{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{1} < {bits} ? {0} << {1} : 0",
    "shr": "{1} < {bits} ? {0} >> {1} : -({0} < 0)",
    "bfe": "extract_bits({0}, {1}, {2}, {is_signed})",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
    "cvt": "{0}",
    "cvta": "{0}",  # the spaces do not overlap, so a generic address needs no window
    "setp.eq": "{0} == {1}",
    "setp.ne": "{0} != {1}",
    "setp.lt": "{0} < {1}",
    "setp.le": "{0} <= {1}",
    "setp.gt": "{0} > {1}",
    "setp.ge": "{0} >= {1}",
}
FLOAT = ANY_TYPE | {
    "neg": "-{0}",
    "abs": "fabs({0})",
    "min": "fmin({0}, {1})",
    "max": "fmax({0}, {1})",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "fma": "sizeof {0} == 4 ? fmaf({0}, {1}, {2}) : fma({0}, {1}, {2})",
    "cvt": "{0}",
    "cvt.rzi": "trunc({0})",
    "cvt.rmi": "floor({0})",
    "cvt.rpi": "ceil({0})",
    "cvt.rni": "rint({0})",
    "setp.eq": "{0} == {1}",
    "setp.ne": "islessgreater({0}, {1})",
    "setp.lt": "{0} < {1}",
    "setp.le": "{0} <= {1}",
    "setp.gt": "{0} > {1}",
    "setp.ge": "{0} >= {1}",
    "setp.equ": "!islessgreater({0}, {1})",
    "setp.neu": "{0} != {1}",
    "setp.ltu": "!({0} >= {1})",
    "setp.leu": "!({0} > {1})",
    "setp.gtu": "!({0} <= {1})",
    "setp.geu": "!({0} < {1})",
    "setp.nan": "isunordered({0}, {1})",
    "setp.num": "!isunordered({0}, {1})",
}
# Sources that do not have the instruction's type, by position.
SOURCE_TYPES = {
    "selp": {2: "pred"},
    "shl": {1: "u32"},
    "shr": {1: "u32"},
    "bfe": {1: "u32", 2: "u32"},
    "bfi": {2: "u32", 3: "u32"},
    "mad.wide": {2: "u64"},
}
SPACES = {"global", "shared", "local", "const"}
# Modifiers that ask for what the C does anyway.
IMPLIED = {"rn", "uni", "nc", "volatile", "to"}


class Variable(NamedTuple):
    space: str
    address: int
    content: bytes


class Translation:
    """`source` is the C. The other public attributes say what a launch must provide."""

    def __init__(self, ptx):
        ptx = re.sub(r"//.*", "", ptx)
        if re.search(r"\bcall\b", ptx):
            raise NotImplementedError("the kernel calls a function that was not inlined")
        header, body = re.search(r"\.entry([^{]*)\{(.*)\}", ptx, re.DOTALL).groups()
        self.parameter_bytes = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", header)]
        self.variables = dict(read_variables(ptx))
        self.statements = ["entry", *split_statements(body)]  # 0 is not a barrier's number
        self.element_bytes = (
            4  # races are tracked in elements, none wider than the narrowest access
        )
        self._registers = {}
        self._barriers = []

        lines = [self._statement(n, text) for n, text in enumerate(self.statements[1:], 1)]
        local_bytes = [len(v.content) for v in self.variables.values() if v.space == "local"]
        self.source = "\n".join(
            [
                f"#define REGISTERS {len(self._registers)}",
                f"#define LOCAL_BYTES {sum(local_bytes)}",
                f"#define ELEMENT_BYTES {self.element_bytes}",
                '#include "ptx_runtime.h"',
                "static int run_to_barrier(Register *r) {",
                *(f"if (thread->position == {n}) goto after_{n};" for n in self._barriers),
                *lines,
                "return FINISHED;",
                "}",
            ]
        )

    def _statement(self, number, text):
        if text.endswith(":"):
            return f"{label(text[:-1])}:;"
        negation, guard, opcode, rest = re.match(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text).groups()
        try:
            code = self._instruction(number, opcode, re.findall(r"\{.*?\}|[^, ]+", rest))
        except (LookupError, ValueError) as error:
            raise NotImplementedError(f"cannot translate `{text}`") from error
        return f"if ({negation}{self._read(guard, 'pred')}) {{ {code} }}" if guard else code

    def _instruction(self, number, opcode, operands):
        parts = opcode.split(".")
        types = [part for part in parts if TYPE.fullmatch(part)]
        space = next((part for part in parts if part in SPACES), "generic")
        words = [part for part in parts if part not in {*types, space, *IMPLIED}]
        match words, operands:
            case ["ret" | "exit"], []:
                return "return FINISHED;"
            case ["bra"], [target]:
                return f"goto {label(target)};"
            case ["bar" | "barrier", "sync"], ["0"]:
                self._barriers.append(number)
                return f"return {number}; after_{number}:;"
            case ["ld", "param"], [target, name]:
                index = int(name.removesuffix("]").rpartition("_param_")[2])
                return self._write(
                    target, types[0], f"(Register){{parameters[{index}]}}.{types[0]}"
                )
            case ((["ld"] | ["ld", "v2" | "v4"]), [targets, address]):
                return self._access(number, space, types[0], address, targets, writing=False)
            case ((["st"] | ["st", "v2" | "v4"]), [address, sources]):
                return self._access(number, space, types[0], address, sources, writing=True)
            case ["mov"], [target, source] if "{" in target + source:
                return self._repack(types[0], target, source)
        return self._arithmetic(".".join(words), types, *operands)

    def _arithmetic(self, name, types, target=None, *sources):
        result_type, source_type = types[0], types[-1]
        template = (FLOAT if source_type[0] == "f" else INTEGER)[name]
        exceptions = SOURCE_TYPES.get(name, {})
        values = [self._read(s, exceptions.get(i, source_type)) for i, s in enumerate(sources)]
        value = template.format(*values, bits=source_type[1:], is_signed=int(source_type[0] == "s"))
        if name.startswith("setp"):
            result_type = "pred"
        elif name.endswith("wide"):
            result_type = f"{source_type[0]}{2 * width(source_type)}"
        elif source_type[0] == "f" and result_type[0] != "f":
            kind = "int" if result_type[0] == "s" else "uint"
            limits = np.iinfo(f"{kind}{width(result_type)}")
            value = f"saturate({value}, -(s128){-limits.min}ULL, {limits.max}ULL)"
        return self._write(target, result_type, value)

    def _access(self, number, space, element_type, address, vector, writing):
        items = elements(vector)
        size = len(items) * width(element_type) // 8
        self.element_bytes = min(self.element_bytes, size)
        where = " + ".join(self._read(term, "u64") for term in address.strip("[]").split("+"))
        place = f"locate({space.upper()}, {where}, {size}, {int(writing)}, {number})"
        moves = [
            f"p[{i}] = {self._read(item, element_type)};"
            if writing
            else self._write(item, element_type, f"p[{i}]")
            for i, item in enumerate(items)
        ]
        return f"{{ {element_type} *p = {place}; {' '.join(moves)} }}"

    def _repack(self, whole_type, target, source):
        """`mov {low, high}, whole` or `mov whole, {low, high}`."""
        pieces = elements(target if "{" in target else source)
        bits = width(whole_type) // len(pieces)
        if "{" in target:
            whole = self._read(source, whole_type)
            return " ".join(
                self._write(piece, f"b{bits}", f"{whole} >> {i * bits}")
                for i, piece in enumerate(pieces)
            )
        terms = [f"(u64){self._read(p, f'b{bits}')} << {i * bits}" for i, p in enumerate(pieces)]
        return self._write(target, whole_type, " | ".join(terms))

    def _read(self, operand, as_type):
        if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
            owner = "thread->" if special[1] == "tid" else ""
            return f"({as_type}){owner}{special[1]}[{'xyz'.index(special[2])}]"
        if operand in self.variables:
            bits = self.variables[operand].address
        elif re.fullmatch(r"0[fd][0-9A-F]+", operand):
            bits = int(operand[2:], 16)
        elif re.match(r"-?\d", operand):
            bits = int(operand.removesuffix("U"), 0) % 2**64
        else:
            return f"{self._register(operand)}.{as_type}"
        return f"(Register){{{bits}ULL}}.{as_type}"

    def _write(self, operand, as_type, value):
        register = self._register(operand)
        if as_type[0] == "f":
            return f"{register}.{as_type} = {value};"
        if as_type == "pred":
            return f"{register}.u64 = ({value}) & 1;"
        # Loads and conversions extend their result to fill a wider register.
        return f"{register}.u64 = ({as_type})({value});"

    def _register(self, name):
        if not re.fullmatch(r"%(p|rs|r|rd|f|fd)\d+|%SPL?|%?(te?mp|lhs|rhs|_)\w*", name):
            raise ValueError(f"{name} is not an ordinary register")
        return f"r[{self._registers.setdefault(name, len(self._registers))}]"


def read_variables(ptx):
    for index, (space, alignment, name, size, initial) in enumerate(VARIABLE.findall(ptx), 1):
        content = bytes(map(int, re.findall(r"\d+", initial))).ljust(int(size), b"\0")
        # As aligned as it is declared to be, and no more.
        yield name, Variable(space, index * VARIABLE_SPACING + int(alignment), content)


def split_statements(body):
    """Instructions and labels, without declarations and the braces of nested scopes."""
    for text in re.sub(r"(\$\w+:)", r"\1;", body).split(";"):
        text = " ".join(text.split()).lstrip("{} ")
        if text and not text.startswith("."):
            yield text


def elements(vector):
    return re.findall(r"[^{}, ]+", vector)


def label(name):
    return name.replace("$", "_")


def width(type_name):
    return int(type_name[1:])
