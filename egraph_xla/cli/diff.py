"""`egraph-xla diff`."""

import argparse

from egraph_xla.locking.comparing import compare_files


def run(arguments: argparse.Namespace) -> int:
    differences = compare_files(arguments.old, arguments.new)
    for difference in differences:
        print(f"{difference.title}: {difference.note}".rstrip())
        for word, changes in (("lost", difference.lost), ("gained", difference.gained)):
            for change in changes:
                print(f"  {word} {change.rule} at {change.source}")
    lost, gained = sum(len(own.lost) for own in differences), sum(len(own.gained) for own in differences)
    print(f"changes: {lost} lost, {gained} gained")
    return int(lost > 0)
