"""Loads kernel text: what all kernels share from ``templates/``, and the rest from each primitive's folder."""

from __future__ import annotations

from pathlib import Path

import jinja2

from .._layout.dtypes import widened
from . import spelling
from .launch import Language

_HERE = Path(__file__).parent
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_HERE / "templates", _HERE.parent / "_primitives"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(
    named=jinja2.pass_context(lambda context, name: context[name]),  # An operand whose name is in a variable.
    widened=widened,
    triton_type=spelling.triton_type,
    triton_literal=spelling.triton_literal,
    cpp_literal=spelling.cpp_literal,
)


def template(name: str, language: Language) -> jinja2.Template:
    return TEMPLATES.get_template(f"{name}.{language}.jinja")


def kernel_name(template: str) -> str:
    return template.rpartition("/")[2]
