"""Applies grace_dl's patches to a Horovod or BytePS source tree: all of them, or none."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from grace_dl.upstream import UpstreamError, series, trees


def main() -> int:
    parser = argparse.ArgumentParser(prog="apply_patches.sh", description=__doc__)
    parser.add_argument("upstream", metavar="UPSTREAM", help="horovod or byteps. The tree shows which version")
    parser.add_argument("tree", metavar="DIR", type=Path, help="a git clone or an unpacked source archive")
    parser.add_argument("--check", action="store_true", help="say what would happen, and change nothing")
    parser.add_argument("--reverse", action="store_true", help="remove the patches")
    args = parser.parse_args()
    try:
        release, changes = trees.plan(args.upstream, args.tree, args.reverse)
        if not args.check:
            series.write(changes)
    except (UpstreamError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    if not changes:
        outcome = "not applied, so there is nothing to reverse" if args.reverse else "already applied"
    else:
        outcome = f"{'can be ' * args.check}{'reversed' if args.reverse else 'applied'} ({len(changes)} files)"
    print(f"{release} in {args.tree}: patches {outcome}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
