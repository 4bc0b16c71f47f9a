"""Loads kernel text: what all kernels share from ``templates/``, and the rest from each primitive's folder."""

from __future__ import annotations

from pathlib import Path

import jinja2

from .launch import Language

_HERE = Path(__file__).parent
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_HERE / "templates", _HERE.parent / "_primitives"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def template(name: str, language: Language) -> jinja2.Template:
    return TEMPLATES.get_template(f"{name}.{language}.jinja")


def kernel_name(template: str) -> str:
    return template.rpartition("/")[2]
