"""The explorer: one HTML page on the fusions that a program compiles.

In reading order: `recording` gathers the stages of each compile, `sections` lays one out, with the
IterDomains of `domains`, the graphs of `pictures` and the parameters of `choices`, and `page` puts
them together. `markup` is their HTML.
"""

from fuser.explorer.page import Page

__all__ = ["Page"]
