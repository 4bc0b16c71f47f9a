"""Loads kernel text: what all kernels share from ``templates/``, and the rest from each primitive's folder."""

from __future__ import annotations

import re
from pathlib import Path

import jinja2

from .._layout.dtypes import widened
from . import spelling
from .launch import Language


def hoisted(body: str, counter: str) -> tuple[str, str]:
    """The lines of a loop's body that can run once ahead of it, and the others. Only Inductor's temporaries move,
    with the assertions on them. Triton itself leaves a load in any loop that stores."""
    varying, ahead, inside = {counter}, [], []
    for line in filter(str.strip, body.splitlines()):
        can_move = re.match(r"tmp\d+ = |tl\.device_assert\(", line)
        if can_move and varying.isdisjoint(re.findall(r"\w+", line)):
            ahead.append(line)
        else:
            inside.append(line)
            varying.update(re.findall(r"\w+", line.partition(" = ")[0]) if " = " in line else ())
    return "\n".join(ahead), "\n".join(inside)


_HERE = Path(__file__).parent
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_HERE / "templates", _HERE.parent / "_primitives"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(
    named=jinja2.pass_context(lambda context, name: context[name]),  # An operand whose name is in a variable.
    hoisted=hoisted,
    widened=widened,
    triton_type=spelling.triton_type,
    triton_literal=spelling.triton_literal,
    cpp_literal=spelling.cpp_literal,
)


def template(name: str, language: Language) -> jinja2.Template:
    return TEMPLATES.get_template(f"{name}.{language}.jinja")


def kernel_name(template: str) -> str:
    return template.rpartition("/")[2]
