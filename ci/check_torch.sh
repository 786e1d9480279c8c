#!/usr/bin/env bash
# Runs the tests on another torch than the pinned one, in an environment of its own.
#
#     ci/check_torch.sh VENV newest|oldest [OPTION OF pytest]...
#
# `newest` takes the newest torch on the index, builds Horovod and BytePS for it, and tests those and DDP.
# `oldest` takes the oldest torch that grace_dl.dist supports, and tests DDP. It needs a PYTHON from 3.7 to 3.10.
set -euo pipefail
case ${2:-} in
newest) torch=torch upstreams=(horovod byteps) suites=(tests/on_ddp tests/on_horovod tests/on_byteps tests/updates tests/sharded) ;;
oldest) torch=torch==1.13.0 upstreams=() suites=(tests/on_ddp) ;;
*)
    echo "usage: ci/check_torch.sh VENV newest|oldest [OPTION OF pytest]..." >&2
    exit 2
    ;;
esac
venv=$(realpath --canonicalize-missing "$1")
cd "$(dirname "$0")/.."

[[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
# An editable install from pyproject.toml needs pip 21.3.
"$venv/bin/python" -m pip install --quiet --upgrade 'pip>=21.3' "$torch"
"$venv/bin/python" -m pip install --quiet --editable '.[demo]' --requirement requirements/test/all.txt
for upstream in "${upstreams[@]}"; do
    "$venv/bin/grace-dl" build "$upstream" --cpu
done
"$venv/bin/python" -c 'import sys, torch; print("Python", sys.version.split()[0], "with torch", torch.__version__)'
exec "$venv/bin/python" -m pytest "${suites[@]}" "${@:3}"
