"""Finds molecules in SMILES notation, by the rules that Intern-S1's tokenizer applies where RDKit is not installed."""

import collections
import itertools
import re
from collections.abc import Iterator

# The elements of two letters, by their first.
_PAIRED = (
    "A[cglmrstu]|B[aehikr]|C[adeflmnorsu]|D[bsy]|E[rsu]|F[elmr]|G[ade]|H[efgos]|I[nr]|Kr|L[airuv]|M[cdgnot]"
    "|N[abdehiop]|O[gs]|P[abdmortu]|R[abefghnu]|S[bcegimnr]|T[abcehilms]|Xe|Yb|Z[nr]"
)
_ATOM = re.compile(f"{_PAIRED}|(?!{_PAIRED})[BCFHIKNOPSUVWYbcnops]")
# The bound on a bracket keeps the search linear. No atom comes near it.
_CANDIDATE = re.compile(rf"(?![:.=])(?:\[[^\]]{{1,256}}\]|{_ATOM.pattern}|[-().=#@\d$%*:+/\\]){{10,}}(?<![:.=])")
_LETTER = re.compile("[A-Za-z]")
_BOND = r"[-=#:/\\.$]"
_LOOSE_BOND = re.compile(f"^{_BOND}|{_BOND}(?:{_BOND}|$)")
_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_RING_LABEL = re.compile(r"%\d\d|\d")
_ORGANIC = re.compile(rf"(?:{_RING_LABEL.pattern}|Cl|Br|[BCNOPSFIbcnops()]|{_BOND}|\[[^\[\]]*\])*")
_NO_ATOM = re.compile(r"[A-GI-Za-z]{3}|\d{4}|\d\D+\d+\D+\d")


def molecules(text: str) -> Iterator[re.Match[str]]:
    for found in _CANDIDATE.finditer(text):
        neighbours = text[max(found.start() - 1, 0) : found.start()] + text[found.end() : found.end() + 1]
        if not _LETTER.search(neighbours) and _is_plausible(found[0]):
            yield found


def _is_plausible(text: str) -> bool:
    if len(_LETTER.findall(text)) < 5 or _LOOSE_BOND.search(text) or not _ORGANIC.fullmatch(text):
        return False
    if min(itertools.accumulate((each == "(") - (each == ")") for each in text)) < 0:
        return False
    rings = collections.Counter(_RING_LABEL.findall(_BRACKET.sub(" ", text)))
    if any(count % 2 for count in rings.values()) or not (rings or re.search("[A-Z]", text)):
        return False
    # The authors check the first bracket's form alone, and look for parentheses only until they find an atom.
    brackets = _BRACKET.findall(text)
    if brackets and _NO_ATOM.search(brackets[0]):
        return False
    for inside in brackets:
        if "(" in inside or ")" in inside:
            return False
        if _ATOM.match(inside):
            break
    return True
