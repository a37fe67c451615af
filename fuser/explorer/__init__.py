"""The explorer: one HTML page on the fusions that a program compiles.

In reading order: `recording` gathers the stages of each compile, `sections` lays one out, with the
IterDomains of `domains` and the graphs of `pictures`, and `page` puts them together.
"""

from fuser.explorer.page import Page

__all__ = ["Page"]
