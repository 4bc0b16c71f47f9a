"""Compare more random programs with eager than the test suite draws. From tests/: ``python -m scatter.fuzz --help``.

A wrong value always fails. An error that stock raises for the same program is listed, and counted apart.
"""

import argparse
import collections
import contextlib
import functools
import sys

from harness import Target, disabled

from .programs import Program, compare_with_eager, run_rewritten_graph


def error_of(seeds, compile, target):
    try:
        compare_with_eager([Program(seed, target.has_dtype) for seed in seeds], compile, target.device)
    except Exception as error:
        return error


def findings(seeds, attempt):
    """(seeds, error, whether stock shares it) for each program that fails alone, and for the rest together."""
    if not seeds or (error := attempt(seeds)) is None:
        return []
    if len(seeds) > 1:
        alone = [found for seed in seeds for found in findings([seed], attempt)]
        rest = [seed for seed in seeds if all(seed not in failed for failed, *_ in alone)]
        return alone + findings(rest, attempt) if alone else [(seeds, error, False)]
    with disabled():
        is_shared = type(error) is not AssertionError and type(attempt(seeds)) is type(error)
    return [(seeds, error, is_shared)]


def main():
    parser = argparse.ArgumentParser(description="Compare random programs of writes with eager.")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--target", help="cpu, cuda, xpu or mps; without it, run the rewritten graph in eager"
    )
    parser.add_argument("--batch", type=int, default=1, help="programs in each compiled graph")
    parser.add_argument("--dynamic", action="store_true")
    options = parser.parse_args()
    target = Target(options.target or "cpu")
    compile = functools.partial(
        target.compile if options.target else run_rewritten_graph, dynamic=options.dynamic
    )
    attempt = functools.partial(error_of, compile=compile, target=target)
    counts, end = collections.Counter(), options.first + options.count
    with contextlib.suppress(KeyboardInterrupt):
        for first in range(options.first, end, options.batch):
            batch = list(range(first, min(first + options.batch, end)))
            for seeds, error, is_shared in findings(batch, attempt):
                counts["shared" if is_shared else "failed"] += 1
                text = f"in stock too: {str(error).splitlines()[0]}" if is_shared else str(error)[:1200]
                print(f"seeds {seeds}: {type(error).__name__}: {text}\n", flush=True)
            counts["done"] += len(batch)
    print(f"{counts['done']} programs, {counts['failed']} failed, {counts['shared']} raise in stock too")
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
