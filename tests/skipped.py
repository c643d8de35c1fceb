"""Ends `make test`: says which groups of tests did not run, and how to run them.

Usage: skipped.py REPORT, where REPORT is pytest's --junit-xml file.
"""

import re
import sys
from collections import defaultdict
from xml.etree import ElementTree

#: The first pattern that is found in the reason for a skip gives its remedy.
_REMEDIES = {
    r"GPU|sm_90|CUDA": "on a machine with an NVIDIA GPU: make test EXTRAS=dev FOURSTROKE_CUDA=ON",
    r"openvino": ".venv/bin/pip install --no-deps openvino, then make test EXTRAS=dev",
    r"make wheel": "make test-install",
    r"download": "with access to Hugging Face: make test EXTRAS=dev",
    r"(?i:torch|transformers|tokenizers|huggingface|uvicorn|onnx|\bort\b|sdpa)": "make test EXTRAS=dev",
}
_OTHER_TARGETS = {
    "CUDA's compiler and host code": "make test-cuda",
    "the plug-ins": "make test-llama test-onnxruntime",
    "Arm, and x86 without AVX": "make emulate",
    "the sanitizers and the fuzzer": "make sanitize sanitize-threads fuzz",
    "the packages": "make test-install",
    "Windows and macOS": "make test-windows test-windows-wheel macos",
}


def skipped_groups(report: str) -> dict[str, set[str]]:
    """The files with a skipped test, by remedy. Where none is known, the reason stands for it."""
    groups = defaultdict(set)
    for case in ElementTree.parse(report).iter("testcase"):
        skip = case.find("skipped")
        if skip is None or skip.get("type") == "pytest.xfail":
            continue
        # A file that is skipped as a whole has no class name, and its reason is in the text.
        file = re.findall(r"\btest_(\w+)", case.get("classname") or case.get("name", ""))[0]
        reason = skip.get("message", "") if case.get("classname") else (skip.text or "").partition("Skipped: ")[2]
        remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason))
        groups[next(remedies, f"not here: {reason}")].add(file)
    return groups


def main(report: str) -> None:
    print("\nThe tests passed.")
    for remedy, files in skipped_groups(report).items():
        print(f"Skipped, wholly or in part: {', '.join(sorted(files))}\n    {remedy}")
    print("Not part of `make test`:")
    for group, command in _OTHER_TARGETS.items():
        print(f"    {group:<32}{command}")


if __name__ == "__main__":
    main(*sys.argv[1:])
