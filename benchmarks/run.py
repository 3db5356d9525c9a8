"""Measure safeort beside raw sessions, and print Markdown. Needs benchmarks/requirements.txt.

python benchmarks/run.py [--seconds 60] [--chart docs/performance.svg] [ROW ...]

Beside each time is its ratio to raw's. CPU time is for one call, with that of all workers.
A result that differs from raw's fails its row. PYTHONPATH can name another safeort to measure.
"""

import argparse
import fnmatch
import importlib
import sys
import time
import traceback

import harness  # isort: skip - first, because it turns telemetry off

# The last keeps its large sessions open until the end.
TOPICS = (
    "calls",
    "load",
    "bindings",
    "pools",
    "starting",
    "choosing",
    "openvino_api",
    "libraries",
    "generation",
)


def parse(rows):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = f"a name, or a pattern such as 'cache-*': {', '.join(rows)}"
    parser.add_argument("rows", nargs="*", metavar="ROW", default=["*"], help=names)
    parser.add_argument("--seconds", type=float, help="for each row, instead of its own budget")
    parser.add_argument("--tries", type=int, help="how many times to start with new sessions")
    parser.add_argument(
        "--only", action="append", default=[], help="a contender to keep beside raw, as 'isolated'"
    )
    parser.add_argument("--chart", help="where to draw the comparisons with process pools")
    options = parser.parse_args()
    if unknown := [each for each in options.rows if not fnmatch.filter(rows, each)]:
        parser.error(f"no such row: {', '.join(unknown)}. See --help for the list.")
    options.rows = [name for name in rows if any(fnmatch.fnmatch(name, p) for p in options.rows)]
    return options


def main():
    # Imported here, since each process of a process pool imports this file again.
    import safeort

    import report
    from rows import ROWS, Budget

    for topic in TOPICS:
        importlib.import_module(f"rows.{topic}")
    options, failed = parse(ROWS), []
    print(report.machine())
    print(f"Measuring {safeort.__path__[0]}", file=sys.stderr)
    for name in options.rows:
        seconds = ROWS[name].seconds if options.seconds is None else options.seconds
        start = time.perf_counter()
        try:
            ROWS[name].work(Budget(seconds, options.tries, tuple(options.only)))
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if len(report.COMPARED) > 1:
        report.summary()
    if options.chart:
        report.chart(options.chart)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    with harness.CLEANUP:
        sys.exit(main())
