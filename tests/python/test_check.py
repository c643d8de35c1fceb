"""fourstroke check: the forms of program that it takes, what it reports, and what it refuses."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fourstroke._tools import cli
from fourstroke._tools.check import build, check, find_chip, model, run

pytestmark = pytest.mark.skipif(not model.LIBRARY.exists(), reason="needs Linux and FOURSTROKE_ASCEND=ON")

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "check_programs"
HEADERS = '#include "acl/acl.h"\n#include "kernel_operator.h"\n'
COMPILERS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"needs {name}"))
    for name in ("g++", "clang++")
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capfd):
    def run_command(*words):
        return cli.main(["check", *map(str, words)]), *capfd.readouterr()

    return run_command


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def kernel_of(body, before=""):
    """The body is on line 4."""
    main = "int main() { k<<<1, nullptr, nullptr>>>(nullptr); }"
    return write("k.asc", f"{HEADERS}{before}\n__global__ __vector__ void k(GM_ADDR gm) {{ {body} }}\n{main}\n")


def test_the_tutorial_is_true(command):
    page = (ROOT / "docs/check.md").read_text("utf-8")
    source = Path(shutil.copy(ROOT / "examples/check/square.asc", ".")).read_text()
    for excerpt in re.findall(r"```cpp\n(.*?)```", page, re.DOTALL):
        assert excerpt in source
    sessions = re.findall(r"```text\n\$ fourstroke check (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(sessions) == 2
    for (words, shown), expected_code in zip(sessions, (1, 0), strict=True):
        code, out, _ = command(*words.split())
        # The estimates follow the model's costs, which the tests of its timing hold.
        alike = [re.sub(r"\d+%|[\d.]+ us|[ ─]", "", text) for text in (out, shown)]
        assert (code, alike[0]) == (expected_code, alike[1])


def test_the_manual_lists_what_the_headers_have():
    table = (ROOT / "docs/check.md").read_text("utf-8").partition("| part | names |")[2].partition("\n\n")[0]
    listed = set(re.findall(r"`(\w+)`", table))
    headers = "\n".join(path.read_text() for path in model.HEADERS.glob("[ai]*/**/*.h"))
    calls = set(re.findall(r"^(?:(?:inline )?void |FOURSTROKE_\w+\()([A-Z]\w+)", headers, re.MULTILINE))
    assert len(calls) > 70 and calls - listed == set() and listed - set(re.findall(r"\w+", headers)) == set()


@pytest.mark.parametrize("target", ["ascend-910b2", "ascend-950pr"])
def test_the_other_calls_give_the_right_values(target):
    outcome = check([PROGRAMS / "forms/calls.asc"], target)
    assert (outcome["hazards"], outcome["exit_code"], len(outcome["launches"])) == ([], 0, 3)


def test_json_stays_apart_from_the_programs_output_and_nothing_else_is_written(command):
    program = f"{HEADERS}int main(int count, char** words) {{ for (int i = 1; i < count; ++i) puts(words[i]);"
    program += 'fclose(fopen("made", "w")); return CODE; }'
    code, out, err = command(write("p.cpp", program), "--json", "-D", "CODE=7", "--", "--json", "a b", "--", "")
    assert (code, err) == (1, "--json\na b\n--\n\n")
    assert json.loads(out) == {
        "version": 1,
        "target": "ascend-910b2",
        "ok": False,
        "exit_code": 7,
        "stop": None,
        "hazards": [],
        "estimated_us": 0,
        "launches": [],
    }
    assert sorted(path.name for path in Path().iterdir()) == ["made", "p.cpp"]


def test_a_program_of_several_files_launches_in_each_usual_way(command):
    project = PROGRAMS / "project"
    code, out, _ = command(
        project / "main.cpp", "-I", project / "include", project / "scale.cpp", "-DFACTOR=0.5", "--json"
    )
    places = [(launch["kernel"], Path(launch["file"]).name, launch["line"]) for launch in json.loads(out)["launches"]]
    assert (code, places) == (0, [("twice", "scale.cpp", 19), ("thrice", "main.cpp", 16), ("tiled", "main.cpp", 17)])


@pytest.mark.parametrize("compiler", COMPILERS)
def test_launches_are_found_however_they_are_written(compiler, monkeypatch, capfd):
    monkeypatch.setenv("CXX", compiler)
    shutil.copy(PROGRAMS / "forms/launches.asc", name := '-odd "name" é, $x.asc')
    outcome = check([name], "ascend-910b2")
    lines = Path(name).read_text().splitlines()
    expected = [
        (number, *found.groups())
        for number, line in enumerate(lines, 1)
        if (found := re.search(r"// (\w+), (.+), (\d+)$", line))
    ]
    seen = [(launch["line"], launch["kernel"], launch["kind"], str(launch["blocks"])) for launch in outcome["launches"]]
    assert outcome["ok"] and seen == expected and len(expected) > 10
    assert {launch["file"] for launch in outcome["launches"]} == {f"./{name}"}
    assert capfd.readouterr().out == 'k<<<1, 0, 0>>>(); __global__ " k<<<\n0.25 -1.5\nDumpTensor 7 (AIV 0.0): 3 3\n'


def test_a_programs_own_headers_may_have_the_names_of_ours():
    names = ["core/error.h", "plan/json.h", "plan/ascend/chip.h", "ascend/model/device.h", "ascend/kernel/attention.h"]
    for number, name in enumerate(names):
        write(f"src/{name}", f"namespace fourstroke::ascend {{ constexpr int kOwn{number} = 1; }}\n")
    before = "".join(f'#include "{name}"\n' for name in names)
    before += (
        "namespace fourstroke::ascend { struct Chip {}; enum Memory {}; constexpr int kChips = 0, kBlockBytes = 0; }"
    )
    program = kernel_of(
        "using namespace fourstroke::ascend; static_assert(kOwn0 + kOwn1 + kOwn2 + kOwn3 + kOwn4 == 5);", before
    )
    assert check([program], "ascend-910b2", include_dirs=["src"])["ok"]
    with pytest.raises(ValueError, match=r"k\.asc:3: .*core/error\.h.*-I"):
        check([program], "ascend-910b2")


def test_a_programs_own_helpers_and_macros_keep_their_meaning():
    program = f"""#define ASSERT(call) (call)
    {HEADERS}using namespace AscendC;
    constexpr uint32_t AlignUp(uint32_t a, uint32_t) {{ return assert(a > 0), 5; }}
    template <class T> T min(T, T) {{ return 6; }}
    static_assert(AlignUp(1, 2) == 5 && DivCeil(3, 2) == 2 && pipe_t::PIPE_MTE3 == PIPE_MTE3);
    int main() {{ int code = 0; ASSERT(code = min(1, 2)); aclrtFree(nullptr); return code; }}"""
    outcome = check([write("own.asc", program)], "ascend-910b2")
    assert (outcome["exit_code"], outcome["hazards"]) == (6, [])


def test_constant_halves_round_as_the_models_do():
    values = (
        "0, 1, -2.5, 0.1, 65504, 65519, 65520, 1e30, 3.4e38, 6e-8, 2.9e-8, 3.1e-8, 1e-40, 2049, 2051, 257, 259, 2047.9"
    )
    body = f"constexpr half h[] = {{{values}}}; constexpr bfloat16_t b[] = {{{values}}};"
    body += f"volatile double d[] = {{{values}}};"
    body += "for (int i = 0; i < 18; ++i) assert(h[i].bits == half(d[i]).bits && b[i].bits == bfloat16_t(d[i]).bits);"
    assert check([kernel_of(body)], "ascend-910b2")["ok"]


def test_the_timeline_of_several_launches(command):
    pytest.importorskip("matplotlib")
    program = Path(write("twice.asc", re.sub(r".*<<<.*\n", r"\g<0>\g<0>", (PROGRAMS / "add.asc").read_text())))
    code, out, _ = command(program, "-I", PROGRAMS, "--trace", "t.json", "--plot", "p.svg")
    events = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    adds = [event["dur"] for event in events if event["name"] == "Add" and event["pid"] == 2]
    starts = [event["ts"] for event in events if event["name"] == "Add" and event["pid"] == 2]
    assert code == 0 and "2 launches" in out and "loads from GM to UB" in out
    assert adds == 2 * adds[: len(adds) // 2] and starts == sorted(set(starts))
    assert {event["args"]["source"] for event in events if event["name"] == "Add"} == {"twice.asc:41"}
    assert "vector core 0, MTE2" in Path("p.svg").read_text()


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    """Runs one case of the program, and gives each hazard's lines as their text."""
    source, chip = PROGRAMS / "forms/mistakes.asc", find_chip("ascend-910b2")
    program, lines = build([source], chip, tmp_path_factory.mktemp("mistakes")), source.read_text().splitlines()

    def run_case(name, **options):
        outcome = run(program, chip, [name], **options)
        for place in (outcome["stop"], *outcome["hazards"], *(hazard.get("other") for hazard in outcome["hazards"])):
            if place and "line" in place:
                place["text"] = lines[place["line"] - 1]
        return outcome

    return run_case


@pytest.mark.parametrize(
    ("case", "kind", "call", "other"),
    [
        ("used_after_free", "use_after_free", "Abs", "FreeTensor"),
        ("freed_twice", "use_after_free", "FreeTensor", "FreeTensor"),
        ("never_freed", "never_freed", "AllocTensor", None),
        ("empty_queue", "empty_queue", "DeQue", "AllocTensor"),
        ("no_free_buffer", "full_queue", "AllocTensor", "AllocTensor"),
        ("too_deep", "full_queue", "EnQue", "AllocTensor"),
        ("wrong_queue", "race", "Abs", "DataCopy"),
        ("two_cores", "race", "DataCopy", "DataCopy"),
        ("half_loaded", "unwritten", "Abs", None),
        ("loaded_twice", "overwritten", "DataCopy", "DataCopy"),
        ("past_its_buffer", "overflow", "DataCopy", None),
        ("past_its_allocation", "overflow", "DataCopy", None),
        ("too_much_ub", "overflow", "InitBuffer", None),
        ("no_room_to_select", "overflow", "Select", None),
        ("misaligned", "misaligned", "DataCopy", None),
        ("waits_for_ever", "deadlock", "WaitFlag", None),
        ("stuck_in_a_loop", "deadlock", "WaitFlag", None),
        ("counters_not_cleared", "bad_parameter", "SyncAll", None),
        ("freed_too_soon", "race", "aclrtFree", "DataCopy"),
        ("no_blocks", "bad_parameter", "mistake", None),
    ],
)
def test_a_mistake_is_reported_at_its_lines(mistakes, case, kind, call, other):
    outcome = mistakes(case)
    (hazard,) = outcome["hazards"]
    assert (outcome["ok"], hazard["kind"], hazard["call"], hazard.get("other", {}).get("call")) == (
        False,
        kind,
        call,
        other,
    )
    assert call in hazard["text"] and (other is None or other in hazard["other"]["text"])
    assert "remedy" in hazard or kind not in ("race", "use_after_free", "never_freed", "empty_queue", "full_queue")


@pytest.mark.parametrize(
    "case", ["padding", "unused_result", "loose_size", "software_barrier", "cleared_first", "unused_tile"]
)
def test_what_is_harmless_on_a_chip_passes(mistakes, case):
    outcome = mistakes(case)
    assert outcome["ok"] and len(outcome["launches"]) == 1


def test_a_program_that_launches_nothing_does_not_pass(tmp_path, capfd):
    (tmp_path / "idle.asc").write_text("/*\n#ifdef __DAV_VEC__\n*/\nint main() {}\n")
    assert main(["check", str(tmp_path / "idle.asc")]) == 1
    assert "nothing was checked" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("case", "kind", "words", "text"),
    [
        ("null_pointer", "crash", "the kernel mistake crashed with signal 11", "Duplicate"),
        ("recursion", "crash", "the kernel mistake crashed with signal 11", "<<<"),
        ("assertion", "crash", "the kernel mistake crashed with signal 6", "__global__"),
        ("exits", "crash", "the kernel mistake ended the program", "<<<"),
        ("host_crashes", "crash", "the host's code crashed with signal 6", ""),
        ("spins", "timeout", "the kernel mistake did not end within", "__global__"),
        ("barriers_for_ever", "timeout", "endless loop", "PipeBarrier"),
        ("host_spins", "timeout", "the host's code did not end", ""),
    ],
)
def test_a_crash_or_an_endless_loop_is_reported_as_that(mistakes, case, kind, words, text):
    for timeout in (0.2, 2, 20):  # On a busy machine, the first may be over before the program gets there.
        outcome = mistakes(case, timeout=timeout)
        stop = outcome["stop"]
        if words in stop["message"] and text in stop.get("text", ""):
            break
    assert (outcome["ok"], stop["kind"]) == (False, kind) and words in stop["message"] and text in stop.get("text", "")


def test_pipes_that_wait_for_each_other_are_both_reported(mistakes):
    outcome = mistakes("wait_for_each_other")
    assert [(hazard["kind"], hazard["pipe"]) for hazard in outcome["hazards"]] == [
        ("deadlock", "V"),
        ("deadlock", "MTE2"),
    ]
    assert outcome["stop"]["kind"] == "hang"


def test_hazards_outlive_a_crash(mistakes):
    outcome = mistakes("race_then_crash")
    assert ([hazard["kind"] for hazard in outcome["hazards"]], outcome["stop"]["kind"]) == (["race"], "crash")


def test_memory_grows_no_faster_than_the_instructions(tmp_path):
    program = build([PROGRAMS / "ping_pong.asc"], find_chip("ascend-910b2"), tmp_path)
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True);"
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    small, middle, large = (
        int(subprocess.check_output([sys.executable, "-Sc", measure, program, str(tiles)]))
        for tiles in (4000, 8000, 16000)
    )
    assert small < middle and large - middle < 2.5 * (middle - small)


MATMUL = "matmul::Matmul<matmul::MatmulType<AscendC::TPosition::GM, CubeFormat::ND, half>> mm;"
TENSOR = "AscendC::LocalTensor<float> x;"


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("before", "body", "message"),
    [
        ('#include "lib/matmul_intf.h"', MATMUL, "4: the model lacks the Matmul class, here MatmulType"),
        (
            "",
            "AscendC::MicroAPI::RegTensor<float> r;",
            "4: the model lacks register-level code, here MicroAPI::RegTensor",
        ),
        ("", f"{TENSOR} AscendC::Sigmoid(x, x, 8);", "4: the model lacks AscendC::Sigmoid"),
        ("", "AscendC::TBufPool<AscendC::TPosition::VECIN> pool;", "4: the model lacks AscendC::TBufPool"),
        (
            "using namespace AscendC;",
            f"{TENSOR} Tanh<float>(x, x);",
            "4: Tanh is not declared. If it is part of Ascend C, the model lacks it",
        ),
        (
            "",
            "AscendC::MmadParams p; p.kDirectionAlign = true;",
            "4: the model lacks AscendC::MmadParams::kDirectionAlign",
        ),
        ("", f"{TENSOR} x.GetPhyAddr();", "4: the model lacks LocalTensor::GetPhyAddr"),
        ("", f"{TENSOR} AscendC::Add(x, x);", "4: Add has wrong arguments, or the model lacks this form of it"),
        ("", "AscendC::LoadData2DParamsV2 p;", "4: only the 950 has LoadData2DParamsV2; --target chooses the chip"),
        ("", "aclrtMemcpy2d();", "4: the model lacks aclrtMemcpy2d"),
        ("", "int a = typo;", "4: ('typo' was not declared|use of undeclared identifier 'typo').*"),
    ],
    ids=range(11),
)
def test_what_does_not_compile_gets_one_line(command, monkeypatch, compiler, before, body, message):
    monkeypatch.setenv("CXX", compiler)
    code, out, err = command(kernel_of(body, before))
    assert (code, out) == (2, "") and re.fullmatch(f"fourstroke: k.asc:{message}\n", err)


@pytest.mark.parametrize(
    ("before", "body", "message"),
    [
        (
            "",
            "AscendC::LocalTensor<int64_t> x; AscendC::Add(x, x, x, 8);",
            "k.asc:4: the model lacks Add with this element type",
        ),
        ("#ifdef __DAV_C220_VEC__\n#endif", "", "k.asc:3: the model lacks __DAV_C220_VEC__"),
        ("__global__ void j() {} int early = (j(), 0);", "", "k.asc:3: the kernel j is called without <<<...>>>"),
        ("void f() { k<<<1, 0>>(); }", "", "k.asc:3: expected a launch"),
        ("void absent();", "absent();", "no file defines absent()"),
        ("#define main other", "", "no file defines main()"),
        ("#error not ready", "", "k.asc:3: .*not ready"),
    ],
    ids=range(7),
)
def test_a_program_that_cannot_be_checked_gets_one_line(command, before, body, message):
    code, out, err = command(kernel_of(body, before), "--trace", "t.json")
    assert (code, out) == (2, "") and re.fullmatch(f"fourstroke: {message}.*\n", err) and not Path("t.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("k.asc --target h100", "expected an Ascend chip: ascend-910b1"),
        ("absent.asc", "there is no file absent.asc"),
        (".", "is a folder"),
        ("k.asc -I absent", "there is no folder absent"),
        ("k.asc --timeout 0", "seconds above 0"),
        ("k.asc --trace k.asc", "would be overwritten"),
        ("k.asc --trace absent/t.json", "cannot write"),
        ("k.asc --jsn", "unrecognized arguments: --jsn"),
        ("-- k.asc", "required: FILE"),
        ("k.asc", "there is no C++ compiler absent-compiler"),
    ],
)
def test_bad_input_is_refused_before_anything_is_compiled(command, monkeypatch, words, message):
    monkeypatch.setenv("CXX", "absent-compiler")
    text = Path(kernel_of("")).read_text()
    code, out, err = command(*words.split())
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err and Path("k.asc").read_text() == text
