"""Declared work: studies from TOML files, and the command line's jobs on tables."""

from pyrobnn.study.code import own_code
from pyrobnn.study.runner import run_study
from pyrobnn.study.study_file import read_study

__all__ = ["own_code", "read_study", "run_study"]
