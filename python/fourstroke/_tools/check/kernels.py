"""Rewrites kernels and their launches into plain C++, as src/ascend/model/api/launch.h shows."""

import json
from collections.abc import Collection, Iterator

from fourstroke._tools.check.source import Source

_MODEL = "::fourstroke::ascend::model::"
_TASK_TYPE = "KERNEL_TASK_TYPE_DEFAULT"
#: Each kind as the arguments of __mix__.
_KINDS = {
    "__vector__": "0, 1",
    "__cube__": "1, 0",
    "KERNEL_TYPE_AIV_ONLY": "0, 1",
    "KERNEL_TYPE_AIC_ONLY": "1, 0",
    "KERNEL_TYPE_MIX_AIV_1_0": "0, 1",
    "KERNEL_TYPE_MIX_AIC_1_0": "1, 0",
    "KERNEL_TYPE_MIX_AIC_1_1": "1, 1",
    "KERNEL_TYPE_MIX_AIC_1_2": "1, 2",
}
#: Without LoadData, which is a common name for a kernel's own function.
_CUBE_CALLS = {"Mmad", "MmadMx", "Fixpipe"}
_VECTOR_WORDS = {"VECIN", "VECOUT", "VECCALC", "LCM", "UB", "PIPE_V", "MTE2_V", "V_MTE3", "CrossCoreWaitFlag"}


def launch_header(kernel: str) -> str:
    """Stands for the aclrtlaunch_KERNEL.h that the vendor's build generates."""
    return f"""#pragma once
#define ACLRT_LAUNCH_KERNEL(kernel) aclrtlaunch_##kernel
void fourstroke_call_{kernel}({_MODEL}LooseArguments);
inline constexpr {_MODEL}LaunchFunction<fourstroke_call_{kernel}> aclrtlaunch_{kernel};
"""


def rewrite(source: Source, *, auto_sync: bool, with_headers: Collection[str]) -> str:
    """`with_headers` are the kernels whose launch_header() some file includes."""
    options = json.dumps([auto_sync, "#pragma fourstroke repeats_apart" in source.preprocessed]).strip("[]")
    ending = ""
    for name, declaration, body in _kernels(source):
        kind = f"{_MODEL}kind_of_mix({_kind(source, declaration, body)})"
        about = f"{{{json.dumps(name, ensure_ascii=False)}, {kind}, {{{options}}}, {_MODEL}Site()}}"
        source.surround(body.start, after=f" {_MODEL}run_as_kernel({about}, [=]() mutable {{")
        source.surround(body.stop, before="}); ")
        if name in with_headers:
            ending += f"\nvoid fourstroke_call_{name}({_MODEL}LooseArguments all) {{ call_loosely({name}, all); }}\n"
    for index, word in enumerate(source.words):
        if word in ("__global__", "__vector__", "__cube__"):
            source.remove(index, index)
        elif word in ("__mix__", _TASK_TYPE) and source.word(index + 1) == "(":
            source.remove(index, source.partner(index + 1))
    # The vendor compiles once for each kind of core. Here a core learns its kind when it runs.
    for index in source.find("if", "constexpr", "("):
        if "is_cube" in source.words[index : source.partner(index + 2)]:
            source.remove(index + 1, index + 1)
    for index in source.find("<", "<", "<"):
        if source.word(index + 3) != "<" and source.word(index - 1) != "operator":
            _rewrite_launch(source, index)
    return source.text() + ending


def _rewrite_launch(source: Source, opening: int) -> None:
    closing = opening + 3
    while source.words[closing : closing + 4] != [">", ">", ">", "("]:
        if source.word(closing) in ("", ";"):
            place = source.tokens[opening].place
            raise ValueError(f"{place}: expected a launch, KERNEL<<<blocks, nullptr, stream>>>(arguments)")
        closing = (source.partner(closing) if source.word(closing) in ("(", "{") else closing) + 1
    request = f"{_MODEL}LaunchRequest({_MODEL}Site(), {source.spelling(opening + 3, closing)})"
    source.remove(opening, closing + 2)
    source.surround(source.start_of_name(opening - 1), before=f"({request}, ")
    source.surround(source.partner(closing + 3), after=")")


def _kernels(source: Source) -> Iterator[tuple[str, range, range]]:
    """Each defined kernel's name, the tokens before its body, and those from its one brace to the other."""
    for index in source.find("__global__"):
        first = end = index
        while source.word(first - 1) not in ("", ";", "{", "}"):
            first -= 1
        while source.word(end) not in ("", ";", "{"):
            end = (source.partner(end) if source.word(end) == "(" else end) + 1
        if source.word(end) == "{":
            yield _function_name(source, range(index, end)) or "", range(first, end), range(end, source.partner(end))


def _function_name(source: Source, head: range) -> str | None:
    """For a member function, its class's."""
    index = head.start
    while index < head.stop:
        if source.word(index) == "(":
            if not source.word(index - 1).startswith("__"):  # Or they are an attribute's.
                return source.word(source.start_of_name(index - 1))
            index = source.partner(index)
        index += 1
    return None


def _kind(source: Source, declaration: range, body: range) -> str:
    for index in declaration:
        if source.words[index] == "__mix__":
            return source.spelling(index + 2, source.partner(index + 1))
        if source.words[index] in _KINDS:
            return _KINDS[source.words[index]]
    reached = _reached_from(source, body)
    for index in reached:
        if source.words[index] == _TASK_TYPE:
            stated = source.word(source.partner(index + 1) - 1)
            if stated not in _KINDS:
                raise ValueError(f"{source.tokens[index].place}: the model lacks kernels of the type {stated}")
            return _KINDS[stated]
    used = {source.words[index] for index in reached}
    if used.isdisjoint(_CUBE_CALLS):
        return _KINDS["__vector__"]
    return _KINDS["__cube__" if used.isdisjoint(_VECTOR_WORDS) else "KERNEL_TYPE_MIX_AIC_1_2"]


def _reached_from(source: Source, body: range) -> list[int]:
    """The tokens of a body, of the functions and classes that it names, of those that they name, and so on."""
    definitions: dict[str | None, list[range]] = {}
    for name, tokens in _definitions(source):
        definitions.setdefault(name, []).append(tokens)
    reached = list(body)
    for index in reached:
        for tokens in definitions.pop(source.words[index], []):
            reached += tokens
    return reached


def _definitions(source: Source) -> Iterator[tuple[str | None, range]]:
    """What stands directly in a namespace, but for kernels."""
    first = end = 0
    while word := source.word(end):
        if word == "template" and end == first and source.word(end + 1) == "<":
            first = end = source.partner(end + 1) + 1
        elif word not in (";", "{", "}"):
            end = (source.partner(end) if word == "(" else end) + 1
        else:
            head = source.words[first:end]
            name = _function_name(source, range(first, end))
            if head[:1] in (["class"], ["struct"], ["using"], ["typedef"]):
                name = source.word(end - 1 if head[0] == "typedef" else first + 1)
            if word == "{" and "namespace" not in head and head != ["extern", '"C"']:
                end = source.partner(end)
            if "__global__" not in head:
                yield name, range(first, end)
            first = end = end + 1
