"""Advice that is worded for Python, as the flags of `pyrobnn compare`."""

import re
from dataclasses import replace

from pyrobnn.diagnostics.reporting.verdict import Finding
from pyrobnn.inference.method import METHODS
from pyrobnn.models.likelihoods import LIKELIHOODS


def as_flags(finding: Finding) -> Finding:
    """Reword the code in a remedy. One that needs Python is dropped."""
    pieces = finding.remedy.split("`")
    flags = [_flag(code) for code in pieces[1::2]]
    pieces[1::2] = flags
    return replace(finding, remedy="`".join(pieces) if all(flags) else "")


def _flag(code: str) -> str:
    if budget := re.fullmatch(r"fit\(\.\.\., time_budget=(\d+)\)", code):
        return f"--time-budget {budget[1]}"
    name = code.partition("(")[0]
    if name in METHODS and "..." not in code:
        return f"--method '{code}'"
    return f"--likelihood {name.lower()}" if code == f"{name}()" and name in LIKELIHOODS else ""
