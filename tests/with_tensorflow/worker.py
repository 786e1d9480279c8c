"""Runs every case on one rank."""

import callback_cases
import keras_cases
import ranks
import tensorflow_cases
import update_cases
import wrapping_cases

from support.launch import serve

cases = {}
for module in (tensorflow_cases, keras_cases, wrapping_cases, callback_cases, update_cases):
    cases.update(ranks.cases_of(module))
if ranks.UPSTREAM == "horovod":
    import horovod_cases

    cases.update(ranks.cases_of(horovod_cases))
serve(cases, ranks.RANK)
ranks.api.shutdown()
