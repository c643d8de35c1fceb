"""Turns a compiler's pages of errors into one line, which says so if it is the model that lacks something."""

import re

from fourstroke._tools.check.source import Source

_ERROR = re.compile(r"^(?P<file>.+?):(?P<line>\d+):(?:\d+:)? (?:fatal )?error: (?P<message>.*)", re.MULTILINE)
_PLACE = re.compile(r"^(.+?):(\d+):\d+: ", re.MULTILINE)
_MISSING_HEADER = re.compile(r"error: (?:(.+): No such file or directory|'(.+)' file not found)")
#: As GCC words it, and then as Clang does.
_UNKNOWN_NAME = [
    r"'(?P<name>\w+)' (?:is not a member of|in(?: namespace)?) '(?P<scope>[^']+)'",
    r"'(?P<scope>[^']+)'(?: \{aka '[^']+'\})? has no member named '(?P<name>\w+)'",
    r"'(?:(?P<scope>[\w:]+)::)?(?P<name>\w+)' (?:(?:was|has) not (?:been )?declared|does not name|is not a namespace)",
    r"there are no arguments to '(?P<name>\w+)'(?P<scope>)",
    r"no \w+ named '(?P<name>\w+)'(?: in (?:namespace )?'(?P<scope>[^']+)')?",
    r"(?:undeclared identifier|unknown type name) '(?P<name>\w+)'(?P<scope>)",
]
_NO_OVERLOAD = re.compile(r"no match(?:ing)? (?:[a-z ]+ )?(?:for|to|of) '(?P<call>[^'(]+)")
_VENDOR_SCOPE = re.compile(r"\b(AscendC|platform_ascendc|QuantMode_t)\b")
_VENDOR_NAME = re.compile(r"acl[A-Za-z]|ACL_|ASC|asc_|ICPU_|KERNEL_|GET_TILING|TILING_KEY|REGIST|__\w+__$")
_ONLY_ON_950 = re.compile(r"fp8_e\w+|LoadData2D(ParamsV2|MxParams)|FixpipeParams(Arch3510|C310)|MmadMx|Subs|Divs")
_MATMUL, _REGISTERS = "the Matmul class", "register-level code"
#: Whole parts of the API, each by the first of these that a program has. Its first error is often a lesser one.
_PARTS = {
    ("MatmulType", "<"): _MATMUL,
    ("REGIST_MATMUL_OBJ",): _MATMUL,
    ("matmul_tiling", "::"): _MATMUL,
    ("matmul", "::", "Matmul"): _MATMUL,
    ("AscendC", "::", "Matmul"): _MATMUL,
    ("MicroAPI", "::"): _REGISTERS,
    ("AscendC", "::", "Reg"): _REGISTERS,
    ("RegTensor", "<"): _REGISTERS,
    ("__simd_vf__",): _REGISTERS,
    ("__VEC_SCOPE__",): _REGISTERS,
    ("__simt_vf__",): "SIMT code",
}


def missing_header(output: str) -> str | None:
    match = _MISSING_HEADER.search(output)
    return match[1] or match[2] if match else None


def first_error(output: str) -> str:
    if match := _ERROR.search(output):
        return "{file}:{line}: {message}".format_map(match.groupdict())
    lines = output.strip().splitlines() or ["the compiler failed without a word"]
    return next((line for line in lines if "error" in line), lines[0])


def explain_compiling(output: str, source: Source) -> str:
    for words, part in _PARTS.items():
        for index in source.find(*words):
            end = index + len(words) + (2 if words[-1] == "Reg" else 1 if words[-1] == "::" else 0)
            name = source.spelling(index, end).removesuffix("<").strip()
            return f"{source.tokens[index].place}: the model lacks {part}, here {name}"
    errors = list(_ERROR.finditer(output))
    if not errors:
        return first_error(output)
    first = errors[0]
    # Clang may find fault with a line's syntax before it says that a name there is unknown.
    messages = [error["message"] for error in errors if error.group("file", "line") == first.group("file", "line")]
    message = next((one for one in messages if any(re.search(name, one) for name in _UNKNOWN_NAME)), messages[0])
    notes = output[: errors[1].start()] if len(errors) > 1 else output
    # An error within our headers belongs to the line that made the call.
    places = [first.group("file", "line"), *_PLACE.findall(notes)]
    file, line = next((place for place in places if place[0] in source.files), places[0])
    return f"{file}:{line}: {_cause(message, notes, source)}"


def _cause(message: str, notes: str, source: Source) -> str:
    if stated := re.search(r'the model lacks [^"]+', message):
        return stated[0]
    for pattern in _UNKNOWN_NAME:
        if unknown := re.search(pattern, message):
            name, scope = unknown["name"], _plain(unknown["scope"] or "")
            if _ONLY_ON_950.fullmatch(name) and "/arch3510.h" not in source.preprocessed:
                return f"only the 950 has {name}; --target chooses the chip"
            if _VENDOR_SCOPE.search(scope) or (not scope and _VENDOR_NAME.match(name)):
                return f"the model lacks {scope}{'::' if scope else ''}{name}"
            if not scope and name[0].isupper() and source.find("namespace", "AscendC"):
                return f"{name} is not declared. If it is part of Ascend C, the model lacks it"
    if (overload := _NO_OVERLOAD.search(message)) and re.search("AscendC::|/ascend/model/", notes):
        name = _plain(overload["call"]).rpartition("::")[2]
        return f"{name} has wrong arguments, or the model lacks this form of it"
    return message


def _plain(name: str) -> str:
    """Without `class` or template arguments."""
    return re.sub(r"^(const )?((class|struct|enum) )*|(?<!operator)<.*>", "", name)


def explain_linking(output: str) -> str:
    if undefined := re.search(r"undefined (?:reference to [`']|symbol: )([^'\n]+)", output):
        if undefined[1] == "main":
            return "no file defines main(); give the host's program too, which launches the kernel"
        name = re.sub(r"^fourstroke_call_(\w+).*", r"the kernel \1", undefined[1])
        return f"no file defines {name}; give all of the program's source files"
    if repeated := re.search(r"(?:multiple definition of [`']|duplicate symbol: )([^'\n]+)", output):
        return f"more than one file defines {repeated[1]}"
    return first_error(output)
