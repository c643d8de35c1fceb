"""Runs a built program, and reads the record that the model leaves."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fourstroke._tools.check.model import Chip

DEFAULT_TIMEOUT = 60.0
_SECONDS_TO_RECORD = 5


def run(
    program: Path,
    chip: Chip,
    arguments: Sequence[str] = (),
    *,
    timeout: float = DEFAULT_TIMEOUT,
    timeline: bool = False,
    stdout: int | None = None,
) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(dir=program.parent) as record:
        environment = os.environ | {"FOURSTROKE_MODEL_TARGET": chip.target, "FOURSTROKE_MODEL_RECORD": record.name}
        environment |= {"FOURSTROKE_MODEL_TIMELINE": "1"} if timeline else {}
        with subprocess.Popen([program, *arguments], env=environment, stdout=stdout) as process:
            try:
                timed_out = not _ends_within(process, timeout)
                if timed_out:
                    process.terminate()  # The model then records where the program was.
                    _ends_within(process, _SECONDS_TO_RECORD)
            finally:
                process.kill()
        launches: list[dict[str, Any]] = []
        latest: dict[str, Any] = {}
        for line in record:
            if line.endswith(b"\n"):  # Or the program was killed while it wrote.
                latest |= (entry := json.loads(os.fsdecode(line)))
                if "launch" in entry or "hung" in entry:
                    latest["running"] = None
                if "launch" in entry:
                    launches.append(entry["launch"])
    if "refusal" in latest:
        raise ValueError(latest["refusal"])
    hazards, code = latest.get("hazards", []), process.returncode
    stop = None
    if timed_out:
        stop = _stop("timeout", f"did not end within {timeout:g} s, so it may be in an endless loop", latest)
    elif "hung" in latest:
        stop = _stop("hang", "cannot go on", {"running": latest["hung"]})
    elif code < 0:
        stop = _stop("crash", f"crashed with signal {-code} ({signal.strsignal(-code)})", latest)
    elif latest.get("running"):
        stop = _stop("crash", "ended the program", latest)
    return {
        "version": 1,
        "target": chip.target,
        "ok": code == 0 and not hazards and stop is None and bool(launches),
        "exit_code": code,
        "stop": stop,
        "hazards": hazards,
        "estimated_us": sum(launch["estimated_us"] for launch in launches),
        "launches": launches,
    }


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _stop(kind: str, what: str, latest: dict[str, Any]) -> dict[str, Any]:
    if not (launch := latest.get("running")):
        return {"kind": kind, "kernel": None, "message": f"the host's code {what}"}
    call = latest.get("latest_call")
    where = "it got at least as far as {file}:{line}" if call else "it was launched at {file}:{line}"
    place = {key: (call or launch)[key] for key in ("file", "line")}
    message = f"the kernel {launch['kernel']} {what}; {where.format_map(place)}"
    return {"kind": kind, "kernel": launch["kernel"], "message": message} | place
