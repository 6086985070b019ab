"""Finds the loops of a disassembled kernel that hold matrix instructions."""

import dataclasses
import heapq
import re
from collections.abc import Iterator

MATRIX = re.compile(r"\b([HIQ]MMA\.|v_mfma_|v_wmma_)")
_BARRIER = re.compile(r"\bBAR\.SYNC|\bs_barrier(_wait)?\b")


@dataclasses.dataclass
class Instruction:
    text: str
    successors: list[int]  # places in the listing


def _sass(code: str) -> list[Instruction]:
    listing = []
    for place, text in enumerate(re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?) *;", code)):
        jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        goes_on = not re.fullmatch(r"EXIT|BRA(\.U)? 0x\w+", text)
        listing.append(Instruction(text, [place + 1] * goes_on + ([int(jump[1], 16) // 16] if jump else [])))
    return listing


def _amdgcn(code: str) -> list[Instruction]:
    lines = [(text, int(at, 16)) for text, at in re.findall(r"^\t(.*?) *// ([0-9A-F]+):", code, re.MULTILINE)]
    places = {address: place for place, (_, address) in enumerate(lines)}
    listing = []
    for place, (text, address) in enumerate(lines):
        successors = [] if text.startswith(("s_branch", "s_endpgm", "s_setpc")) else [place + 1]
        if jump := re.match(r"s_c?branch\w* (\d+)", text):
            successors.append(places[address + 4 + 4 * ((int(jump[1]) + 0x8000) % 0x10000 - 0x8000)])
        listing.append(Instruction(text, successors))
    return listing


def _shortest_turn(listing: list[Instruction], start: int) -> list[str]:
    """From a barrier back to itself, past no other. Branches skip what only rare operands need."""
    before: dict[int, int] = {}
    queue = [(1, each, start) for each in listing[start].successors]
    while queue and start not in before:
        length, place, previous = heapq.heappop(queue)
        if place in before or place >= len(listing):
            continue
        before[place] = previous
        if not _BARRIER.search(listing[place].text):
            for each in listing[place].successors:
                heapq.heappush(queue, (length + 1, each, place))
    turn, place = [], start
    while place in before:
        turn.append(listing[place].text)
        place = before.pop(place)
    return turn[::-1]


def k_loops(code: str) -> Iterator[list[str]]:
    """The instructions of one turn of each loop that has one barrier, and multiplies."""
    listing = _sass(code) or _amdgcn(code)
    for place, instruction in enumerate(listing):
        if _BARRIER.search(instruction.text) and any(
            map(MATRIX.search, turn := _shortest_turn(listing, place))
        ):
            yield turn
