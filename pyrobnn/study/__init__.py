"""Declared work: studies from TOML files, and the command line's jobs on tables."""

from pyrobnn.study.declared import read_study
from pyrobnn.study.runner import run_study

__all__ = ["read_study", "run_study"]
