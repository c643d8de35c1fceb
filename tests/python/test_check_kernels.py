"""Kernels in the vendor's usual styles are right and clean on the model, and none is after losing a synchronization.

A program is built once more with a switch around each synchronization, so that trying one costs a run and no build.
One that another makes up for says "Spare" and why, and taking that away has to leave the program right and clean.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from fourstroke._tools.check import build, check, find_chip, model, run

pytestmark = pytest.mark.skipif(not model.LIBRARY.exists(), reason="needs Linux and FOURSTROKE_ASCEND=ON")

FOLDER = Path(__file__).parent / "check_programs"
PROGRAMS = sorted(FOLDER.glob("*.asc"))
KINDS = {"linear": "cube", "tiled_matmul": "cube", "split_k": "cube"}
KINDS |= dict.fromkeys(("matmul_leaky_relu", "direct_path", "flash_attention"), "mix(1, 2)")

SWITCHES = """#include <cstdlib>
#include <cstring>
#include "kernel_operator.h"
inline bool removed(const char* line) { return strstr(getenv("REMOVED"), line) != nullptr; }
// The tensor that a queue was last given, for a DeQue that is not there.
struct Kept { const void* queue; AscendC::LocalTensor<char> tensor; };
inline AscendC::LocalTensor<char>& kept(const void* queue) {
  thread_local Kept all[16];
  for (Kept& one : all) if (one.queue == nullptr || one.queue == queue) return one.queue = queue, one.tensor;
  abort();
}
#line 1
"""
EVENT = r"(?:(?:Set|Wait)Flag<HardEvent::(?P<event>\w+)>\(|(?:set|wait)_flag\((?P<pipes>\w+, \w+))"
FLAG = r"CrossCore(?:Set|Wait)Flag(?:<.*>)?\((?P<flag>\w+)"
BARRIER = r"(?P<barrier>PipeBarrier<|pipe_barrier|SyncAll|CHECK_ACL\(aclrt(?:Synchronize|StreamWait|RecordEvent))"
QUEUE = r"(?P<queue>\w+)\.(?P<verb>EnQue|DeQue|FreeTensor)(?:<(?P<types>.*)>)?\((?P<tensor>\w*)\)"
SYNCHRONIZATION = re.compile(f"(?:{EVENT}|{FLAG}|{BARRIER}|{QUEUE})[^;]*")


class Removal(NamedTuple):
    lines: tuple[int, ...]
    #: One of these has to be reported. With none, the program has to stay clean.
    kinds: set[str]


def synchronizations(text):
    lines = enumerate(text.splitlines(), 1)
    return {number: found for number, line in lines if (found := SYNCHRONIZATION.search(line.partition("//")[0]))}


def with_switches(text):
    lines = text.splitlines()
    for number, found in synchronizations(text).items():
        call, queue, is_removed = found[0], found["queue"], f'removed(" {number} ")'
        if found["verb"] == "DeQue" and not found["tensor"]:
            call = f"{is_removed} ? kept(&{queue}).ReinterpretCast<{found['types'].split()[-1]}>() : {call}"
        elif found["verb"] == "EnQue":
            call = f"kept(&{queue}) = {found['tensor']}.template ReinterpretCast<char>(); if (!{is_removed}) {call}"
        else:
            call = f"{{ if (!{is_removed}) {call}; }}"
        lines[number - 1] = lines[number - 1].replace(found[0], call)
    return SWITCHES + "\n".join(lines)


def removals(text):
    """Each call alone, and each set together with its wait, which leaves nothing but the race to give it away."""
    calls, lines = synchronizations(text), text.splitlines()
    alone = {"EnQue": {"empty_queue", "deadlock"}, "FreeTensor": {"full_queue", "never_freed"}}
    alone["DeQue"] = {"bad_parameter", "full_queue"}
    groups, handovers = {}, {}
    for number, found in calls.items():
        if found["barrier"]:
            groups[number] = [number]
            continue
        if queue := found["queue"]:
            yield Removal((number,), alone[found["verb"]])
            handovers[queue] = handovers.get(queue, 0) + (found["verb"] == "EnQue")
            if found["verb"] != "FreeTensor":
                groups.setdefault((queue, handovers[queue]), []).append(number)
            continue
        is_set = "set" in found[0].partition("(")[0].lower()
        yield Removal((number,), {"deadlock"} if is_set else {"flag_leftover", "flag_overflow"})
        name, neighbour = found["event"] or found["pipes"], calls.get(number + (1 if is_set else -1))
        if name and neighbour and name == (neighbour["event"] or neighbour["pipes"]):
            groups.setdefault(number - (not is_set), []).append(number)
        else:
            groups.setdefault(name or found["flag"], []).append(number)
    for group in groups.values():
        yield Removal(tuple(group), set() if "// Spare: " in lines[group[0] - 1] else {"race"})


def settings_of(program):
    text = program.read_text()
    target = "ascend-950pr" if "on the 950 only" in text else "ascend-910b2"
    return text, target, "without auto-sync" not in text.lower()


def assert_clean(outcome, about=None):
    assert (outcome["hazards"], outcome["stop"], outcome["exit_code"], outcome["ok"]) == ([], None, 0, True), about


def test_there_are_enough_programs():
    assert len(PROGRAMS) >= 15


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_a_program_is_right_and_clean_on_the_950(program):
    outcome = check([program], "ascend-950pr", auto_sync=settings_of(program)[2])
    assert_clean(outcome)
    assert {launch["kind"] for launch in outcome["launches"]} == {KINDS.get(program.stem, "vector")}
    assert all(launch["estimated_us"] > 0 and launch["pipes"] for launch in outcome["launches"])


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_each_synchronization_that_matters_is_missed(program, tmp_path, monkeypatch):
    text, target, auto_sync = settings_of(program)
    (source := tmp_path / program.name).write_text(with_switches(text))
    chip = find_chip(target)
    built = build([source], chip, tmp_path, include_dirs=[FOLDER], auto_sync=auto_sync)
    cases = list(removals(text))
    assert any("race" in kinds for _, kinds in cases)
    for lines, kinds in [Removal((), set()), *cases]:
        monkeypatch.setenv("REMOVED", f" {' '.join(map(str, lines))} ")
        outcome = run(built, chip, stdout=subprocess.DEVNULL)
        if not kinds:
            assert_clean(outcome, lines)
            continue
        reported = [hazard for hazard in outcome["hazards"] if hazard["kind"] in kinds]
        assert reported and not outcome["ok"], (lines, outcome["hazards"])
        for race in (hazard for hazard in reported if hazard["kind"] == "race"):
            assert race["remedy"] and all(Path(at["file"]).parent in (tmp_path, FOLDER) for at in (race, race["other"]))


@pytest.mark.parametrize(
    ("name", "removed", "earlier", "later", "remedy"),
    [
        ("ping_pong", "MTE3_V", ("DataCopy(yGm", "MTE3"), ("Exp(", "V"), "HardEvent::MTE3_V"),
        ("argmax", "Flag<HardEvent::S_MTE3", ("found(row)", "S"), ("DataCopy(placesGm", "MTE3"), "HardEvent::S_MTE3"),
        ("center", "SyncAll()", ("DataCopy(sumsGm", "MTE3"), ("DataCopy(all", "MTE2"), "SyncAll"),
        ("tiled_matmul", "PIPE_M>", ("Mmad(", "M"), ("Mmad(", "M"), "PipeBarrier<PIPE_M>"),
        ("matmul_leaky_relu", "(kEmptied)", ("DataCopy(rows", "MTE2"), ("Fixpipe(", "FIX"), "CrossCoreSetFlag"),
    ],
)
def test_a_race_has_both_lines_their_pipes_and_the_remedy(name, removed, earlier, later, remedy, tmp_path):
    """With the lines really deleted from the source."""
    text, target, auto_sync = settings_of(FOLDER / f"{name}.asc")
    lines = [line for line in text.splitlines() if removed not in line]
    (source := tmp_path / "broken.asc").write_text("\n".join(lines))
    hazards = check([source], target, include_dirs=[FOLDER], auto_sync=auto_sync)["hazards"]
    expected = {
        (str(source), next(number for number, line in enumerate(lines, 1) if code in line), pipe)
        for code, pipe in (earlier, later)
    }
    races = [hazard for hazard in hazards if hazard["kind"] == "race"]
    assert any(remedy in race["remedy"] for race in races)
    for race in races:
        assert {(at["file"], at["line"], at["pipe"]) for at in (race, race["other"])} == expected
