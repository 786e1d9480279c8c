"""Runs the programs of some seeds on one transport, and writes each rank's records into a folder."""

import faulthandler
import os
import pickle
import sys
import traceback
import warnings
from pathlib import Path

from programs import training, updates
from programs.generator import generate
from support.real_job import RealJob

SECONDS_FOR_A_PROGRAM = 240

transport, folder, *seeds = sys.argv[1:]
job = RealJob(transport)
for seed in seeds:
    faulthandler.dump_traceback_later(SECONDS_FOR_A_PROGRAM, exit=True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            program = generate(int(seed))
            record = (updates if program.every else training).run(job, program)
    except Exception:
        # The other ranks may be waiting in a collective, so the launcher has to end them.
        traceback.print_exc()
        os._exit(1)
    record["warnings"] = {str(each.message) for each in caught if each.category is UserWarning}
    Path(folder, f"{seed}.{job.rank}").write_bytes(pickle.dumps(record))
    job.meet()
faulthandler.cancel_dump_traceback_later()
