"""Figures as the docs show them."""

import numpy as np


def table(headings, rows):
    """In Markdown. Each row is printed as soon as it is known."""
    print("|", " | ".join(headings), "|")
    print("|---" * len(headings) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def spread(figures):
    """The median, with the 10th and 90th percentiles."""
    low, median, high = np.percentile(figures, [10, 50, 90])
    return f"{median:.1f} ({low:.1f} to {high:.1f})"


def bar(words, is_met):
    return f"{words}: {'met' if is_met else '**missed**'}"
