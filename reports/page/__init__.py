"""A report as one HTML file that needs no script and no network."""

from .document import render

__all__ = ["render"]
