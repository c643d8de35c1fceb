"""Counts the instructions that a warp issues for one tile in each CUDA kernel's main loop. It needs no GPU.

cuobjdump -sass -arch sm_90a build/release/src/cuda/hopper_hopper_cu.o | c++filt | python bench/gpu_instructions.py

A count is the shortest trip round the loop that passes through all its matrix products: a tile with no edge and no
option. With --through, the trip must also pass the first instruction that contains the given text. A count is no time.
"""

import argparse
import re
import sys
from collections import Counter, deque
from collections.abc import Iterator
from itertools import pairwise

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", re.MULTILINE)
KINDS = {"products": ("HMMA", "HGMMA"), "FFMA": ("FFMA",), "FADD": ("FADD",), "FMUL": ("FMUL",), "MUFU": ("MUFU",)}


def opcode(instruction: str) -> str:
    """Without a predicate such as @P0 before it, and the modifiers after it."""
    words = instruction.split()
    return (words[1] if instruction.startswith("@") else words[0]).partition(".")[0]


class Kernel:
    def __init__(self, listing: str) -> None:
        lines = INSTRUCTION.findall(listing)
        self.code: list[str] = [text for _, text in lines]
        self._index = {int(address, 16): n for n, (address, _) in enumerate(lines)}

    def successors(self, n: int) -> Iterator[int]:
        text, name = self.code[n], opcode(self.code[n])
        if name == "BRA":
            yield self._index[int(text.split()[-1], 16)]
        is_conditional = text.startswith("@") or "," in text  # A predicate may also be an operand.
        if name not in ("BRA", "EXIT", "RET") or is_conditional:
            yield n + 1

    def path(self, start: int, goal: int, barred: set[int]) -> list[int] | None:
        """The shortest that passes no barred instruction: from its end backwards, and without its goal."""
        before: dict[int, int] = {}
        queue = deque([start])
        while queue and goal not in before:
            here = queue.popleft()
            for n in self.successors(here):
                if n not in before and (n == goal or n not in barred):
                    before[n] = here
                    queue.append(n)
        if goal not in before:
            return None
        path = [before[goal]]
        while path[-1] != start:
            path.append(before[path[-1]])
        return path

    def main_loop(self, through: str | None) -> list[str]:
        products = [n for n, text in enumerate(self.code) if opcode(text) in KINDS["products"]]
        loops = (loop for n in products if (loop := self.path(n, n, set())))
        # The products of a peeled first or last step lie in no loop, and those between two tasks in a longer one.
        loop = min(loops, key=len, default=None)
        if loop is None:
            return []
        stops = sorted(set(loop) & set(products))
        if through:
            stops += [n for n in range(stops[0], len(self.code)) if through in self.code[n]][:1]
        stops.sort()
        legs = [self.path(a, b, set(stops)) for a, b in pairwise([*stops, stops[0]])]
        return [self.code[n] for leg in legs for n in leg or ()] if all(legs) else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--through")
    through = parser.parse_args().through
    print(f"| kernel | all | {' | '.join(KINDS)} |\n" + "|---" * (2 + len(KINDS)) + "|")
    for function in sys.stdin.read().split("Function : ")[1:]:
        if loop := Kernel(function).main_loop(through):
            counts = Counter(map(opcode, loop))
            name = re.sub(r"\w+::|\(anonymous namespace\)::", "", function.partition("\n")[0])
            cells = [len(loop), *(sum(counts[one] for one in kind) for kind in KINDS.values())]
            print(f"| {name} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
