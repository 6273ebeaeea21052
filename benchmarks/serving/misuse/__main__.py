"""The real `stc serve` beside callers that misbehave.

`abandoned.py`, `memory.py` and `stopping.py` each print their tables. The misbehaving callers run
in this process, and the well-behaved caller and the prober of `bystanders.py` each in another.
"""

import argparse
import re
import resource

from benchmarks.serving.misuse.abandoned import report_abandoned
from benchmarks.serving.misuse.bystanders import bystander_processes
from benchmarks.serving.misuse.memory import report_memory
from benchmarks.serving.misuse.stopping import report_stopping


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help='the rows whose "TABLE: TITLE" it matches; TABLE is abandoned, beside, memory or stop',
    )
    only = re.compile(parser.parse_args().only, re.IGNORECASE)

    def chosen(name, rows):
        return {title: row for title, row in rows.items() if only.search(f"{name}: {title}")}

    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    with bystander_processes() as bystanders:
        report_abandoned(chosen, bystanders)
        report_memory(chosen, bystanders)
    report_stopping(chosen)


if __name__ == "__main__":
    main()
