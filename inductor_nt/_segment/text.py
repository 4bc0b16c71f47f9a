"""Loads the kernel text in a ``templates/`` folder."""

from __future__ import annotations

from pathlib import Path

import jinja2


def templates_beside(module_file: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(module_file).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


TRITON = templates_beside(__file__)
