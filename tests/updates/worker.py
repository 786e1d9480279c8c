"""Runs every case of one transport. GRACE_TEST_MATCH, a regular expression, narrows them."""

import faulthandler
import gc
import os
import re
import sys
from functools import partial
from pathlib import Path

from support.launch import serve
from support.real_job import RealJob
from updates.cases import CASES
from updates.harness import SECONDS, WAYS, Site

transport, folder = sys.argv[1:]
job = RealJob(transport)


def run(number, way, case):
    faulthandler.dump_traceback_later(2 * SECONDS, exit=True)
    own = Path(folder, str(number))
    own.mkdir(exist_ok=True)
    # DistributedOptimizer looks through all objects for the model, and need not see those of earlier cases.
    gc.collect()
    gc.freeze()
    job.meet()
    return case(Site(job, way, own))


wanted = re.compile(os.environ.get("GRACE_TEST_MATCH", ""))
chosen = [name for name, (way, _) in CASES.items() if WAYS[way] == transport and wanted.search(name)]
serve({name: partial(run, number, *CASES[name]) for number, name in enumerate(chosen)}, job.rank)
