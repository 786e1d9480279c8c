"""Runs the cases for its number of ranks. GRACE_TEST_MATCH, a regular expression, narrows them."""

import faulthandler
import logging
import os
import re
import sys
from functools import partial
from pathlib import Path

from support.launch import serve
from trainers import cases
from trainers.harness import RANK, SIZE, meet

logging.disable(logging.WARNING)
if SIZE > 1:
    from support.real_job import RealJob

    RealJob("distributed")


def run(case):
    faulthandler.dump_traceback_later(240, exit=True)
    meet()
    return case(Path(sys.argv[1]))


named = {1: cases.ON_ONE, 2: cases.ON_TWO, 3: cases.ON_THREE}[SIZE]
chosen = [name for name in named if re.search(os.environ.get("GRACE_TEST_MATCH", ""), name)]
serve({name: partial(run, named[name]) for name in chosen}, RANK)
