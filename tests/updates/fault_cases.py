"""Ranks that differ, and what is refused. Rank 1 is the odd one."""

import time

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from grace_dl.dist import enable, register_hook
from grace_dl.engine.agreement import Check
from updates.harness import Cases, Driven, Expected, Run, assert_identical, error_of, noise

cases = Cases()
_alive_at_exit = []
SPEC = "topk:0.1,every=2,outer_lr=1"
#: Rank 1's spec, and the word by which every rank learns of it.
DIFFERENCES = {
    "topk:0.1,every=3,outer_lr=1": "every",
    "topk:0.1,every=2,outer_lr=1.4": "outer_lr",
    f"{SPEC},outer_momentum=0.5": "outer_momentum",
    f"{SPEC},overlap=true": "overlap",
    "topk:0.2,every=2,outer_lr=1": "compress_ratio",
    "randomk:0.1,every=2,outer_lr=1": "compressor",
}


def assert_all_told(site, message, kind, *words):
    for each in site.gather(message):
        assert each.startswith(kind) and all(word in each for word in words), each


@cases.on("ddp", each=DIFFERENCES)
@cases.on("horovod", "byteps", each=list(DIFFERENCES)[:1])
def ranks_with_other_settings_are_named_at_the_first_step(site, odd):
    run = Run(site, odd if site.rank == 1 else SPEC)
    assert_all_told(site, error_of(run.train), "DisagreementError", DIFFERENCES[odd], "on rank 1")


@cases.on("plain", "horovod", "byteps", each=["shape", "type", "absent", "frozen"])
def ranks_with_another_model_are_named_and_keep_their_weights(site, difference):
    module = Driven(noise("built", site.rank))
    if site.rank == 1:
        values = {"shape": torch.zeros(1, 130), "type": module.bias.double()}.get(difference, module.bias)
        module.bias = None if difference == "absent" else torch.nn.Parameter(values.detach(), difference != "frozen")
    run = Run(site, SPEC, module)
    before = run.weights()
    assert_all_told(site, error_of(run.train), "DisagreementError", "'bias'", "on rank 1")
    assert_identical(run.weights(), before)


@cases.on()
def ranks_that_load_different_steps_are_named(site):
    run = Run(site, SPEC)
    files = [run.train(2).save() for _ in range(2)]
    run = Run(site, SPEC).load(files[site.rank == 1])
    assert_all_told(site, error_of(lambda: run.train(2)), "DisagreementError", "on rank 1")


@cases.on()
def a_setting_that_one_rank_changes_later_is_named_and_nothing_is_lost(site):
    run = Run(site, SPEC).train(2)
    run.grace.compressor.compress_ratio = 0.5 if site.rank == 1 else 0.1
    assert_all_told(site, error_of(lambda: run.train(2)), "DisagreementError", "compress_ratio", "0.5 on rank 1")
    run.grace.compressor.compress_ratio = 0.1
    run.grace.settle()
    Expected(SPEC, site.size).train(4).settle().assert_met_by(run)


@cases.on(each=[SPEC, f"{SPEC},overlap=true"])
def settle_on_a_rank_that_is_a_whole_round_behind_is_named(site, spec):
    run = Run(site, spec).train(3)
    message = error_of(lambda: run.train(site.rank != 1).settled())
    assert_all_told(site, message, "DisagreementError", "rank 1")
    assert "the outer step" not in message


@cases.on(each=["signsgd", "signum", "terngrad", "dgc:0.1", "auto"])
def a_method_that_does_not_suit_is_refused_by_name(site, method):
    refusal = error_of(lambda: Run(site, f"{method},every=2").train(2))
    assert_all_told(site, refusal, "SettingsError", method.partition(":")[0], "every")


REFUSED = {
    "topk:0.1,memory=dgc,every=2": "dgc",
    "topk:0.1,beta=0.9,every=2": "beta",
    "topk:0.1,gamma=0.9,every=2": "gamma",
    "topk:0.1,communicator=alltoall,every=2": "alltoall",
    "qsgd:1,every=2": "qsgd",
    "topk:0.1,layers={'bias': 'signsgd'},every=2": "signsgd",
    "topk:0.1,outer_lr=1": "outer_lr",
    "topk:0.1,outer_momentum=0.5": "outer_momentum",
    "topk:0.1,overlap=true": "overlap",
    **{f"topk:0.1,every={bad}": "every" for bad in ("0", "-1", "1.5", "often")},
    **{f"topk:0.1,every=2,outer_lr={bad}": "outer_lr" for bad in ("0", "-1", "nan", "inf")},
    **{f"topk:0.1,every=2,outer_momentum={bad}": "outer_momentum" for bad in ("1", "-0.1")},
    "topk:0.1,every=2,overlap=maybe": "overlap",
}


@cases.on("ddp", each=REFUSED)
def a_setting_that_cannot_work_is_refused_by_name(site, spec):
    assert_all_told(site, error_of(lambda: Run(site, spec).train(2)), "SettingsError", REFUSED[spec])


@cases.on("ddp")
def calls_that_cannot_work_are_refused_by_name(site):
    def wrapped():
        return torch.nn.parallel.DistributedDataParallel(Driven())

    def joined():
        run = Run(site, SPEC)
        with run.model.join():
            run.train(2)

    def sharded():
        model = wrapped()
        enable(model, SPEC, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0))

    refused = {
        "enable": lambda: register_hook(wrapped(), SPEC),
        "optimizer": lambda: enable(wrapped(), SPEC),
        "before the optimizer": lambda: enable(wrapped(), torch.optim.SGD(wrapped().parameters(), lr=1.0), SPEC),
        "join": joined,
        "ZeroRedundancyOptimizer": sharded,
        "every": lambda: site.job.grace(SPEC).step(torch.ones(3), "bias"),
    }
    for word, action in refused.items():
        message = error_of(action)
        assert message != "no error" and word in message, f"{word}: {message}"


@cases.on("ddp", "horovod", "byteps")
def the_script_ends_with_a_round_in_flight(site):
    """The last case of each launch, which fails unless every rank then exits cleanly."""
    spec = f"{SPEC},overlap=true"
    run = Run(site, spec).train(3)
    Expected(spec, site.size).train(3).assert_met_by(run)
    # On Horovod a round waits for a late rank, and only its payload stays in flight.
    if site.rank == 1 and site.way != "horovod":
        site.wait_for("ended")
    if site.rank == 1 and site.way == "horovod":
        # So that the others have shut Horovod down before this rank starts its payload.
        require = Check.require
        Check.require = lambda *given: (require(*given), time.sleep(3))[0]
    _alive_at_exit.append(run.train())
    site.announce("ended")
