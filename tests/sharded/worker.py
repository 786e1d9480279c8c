"""Runs every case. GRACE_TEST_MATCH, a regular expression, narrows them."""

import faulthandler
import os
import re
import sys
from functools import partial
from pathlib import Path

from sharded.cases import CASES
from support.launch import serve
from support.real_job import RealJob
from updates.harness import SECONDS, Site

job = RealJob("distributed")


def run(number, case):
    faulthandler.dump_traceback_later(2 * SECONDS, exit=True)
    job.meet()
    return case(Site(job, "plain", sys.argv[1]), Path(sys.argv[1], str(number)))


chosen = [name for name in CASES if re.search(os.environ.get("GRACE_TEST_MATCH", ""), name)]
serve({name: partial(run, number, CASES[name]) for number, name in enumerate(chosen)}, job.rank)
