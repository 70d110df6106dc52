"""The laws. Each is a function from a trial to claims, with its statement as its docstring."""

from .registry import Law, all_laws, law, matches, select

__all__ = ["Law", "all_laws", "law", "matches", "select"]
