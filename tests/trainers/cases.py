"""Functions of a folder, by name, for each number of ranks. Each asserts on all of them."""

import os
import shutil
from functools import lru_cache, partial
from itertools import product
from unittest import mock

import numpy as np
import torch

from trainers.harness import (
    BATCH,
    EXAMPLES,
    LIBRARIES,
    RANK,
    SAVED_AT,
    STEPS,
    WITHOUT,
    Accelerate,
    Lightning,
    Transformers,
    build,
    gather,
    lightning_module,
    meet,
    trained,
)
from updates.harness import arrays, assert_close, assert_identical, error_of, warnings_given

ON_ONE, ON_TWO, ON_THREE = {}, {}, {}
GRADIENTS, UPDATES = "topk:0.1,timeout=90", "topk:0.1,bits=2,every=2,overlap=true,timeout=90"


def case(cases, *choices):
    def add(function):
        for arguments in product(*choices):
            name = " ".join([function.__name__, *map(str, arguments)])
            cases[name] = lambda folder, arguments=arguments: function(folder, *arguments)

    return add


def place(folder, library, spec, lora=False, precision="32"):
    return folder / f"{library} {spec} {lora} {precision}"


@lru_cache(maxsize=None)
def _straight(folder, library, spec, lora, precision):
    return LIBRARIES[library](spec, place(folder, library, spec, lora, precision), lora=lora, precision=precision)


def straight(folder, library, spec, lora=False, precision="32"):
    return _straight(folder, library, spec, lora, precision)


def resumed(folder, library, spec, saved_with, **options):
    kind, saved = (
        LIBRARIES[library],
        place(folder, library, saved_with, options.get("lora", False), options.get("precision", "32")),
    )
    return kind(spec, folder / "resumed", kind.checkpoint(saved), **options)


def assert_agreed(weights):
    first, *others = gather(weights)
    for other in others:
        assert_identical(other, first)


def ours(messages):
    return [each for each in messages if "grace" in each]


@case(ON_TWO, LIBRARIES)
def off_changes_no_bit(folder, library):
    """The library resumes bit for bit by itself, too, which the other cases rest on."""
    without = straight(folder, library, WITHOUT).weights
    assert_identical(resumed(folder, library, WITHOUT, WITHOUT).weights, without)
    for spec in ("off", None):
        assert_identical(straight(folder, library, spec).weights, without)


@case(ON_TWO, LIBRARIES)
def what_compresses_nothing_trains_as_dense_does(folder, library):
    with mock.patch.dict(os.environ, GRACE_DL="topk:1"):
        run = LIBRARIES[library](None, folder / "from the environment")
    assert run.grace.stats()["steps"] == STEPS
    assert_close(run.weights, straight(folder, library, WITHOUT).weights, tolerance=2e-4)


@case(ON_TWO, LIBRARIES, [GRADIENTS, UPDATES], [(False, "32"), (True, "bf16"), (False, "fp16")])
def it_trains_and_resumes_bit_for_bit(folder, library, spec, variant):
    lora, precision = variant
    run = straight(folder, library, spec, lora, precision)
    assert_agreed(run.weights)
    assert all(not np.array_equal(each, run.weights[name]) for name, each in trained(build(lora)).items())
    assert run.grace.stats()["steps"] == STEPS
    with warnings_given() as messages:
        again = resumed(folder, library, spec, spec, lora=lora, precision=precision)
    assert not ours(messages)
    assert_identical(again.weights, run.weights)
    assert again.grace.stats() == run.grace.stats()


@case(ON_TWO, LIBRARIES)
def evaluation_and_the_saved_model_have_the_shared_weights(folder, library):
    run, kind = straight(folder, library, UPDATES), LIBRARIES[library]
    shared, saved = run.evaluated[0], arrays(kind.saved_model(run.folder))
    assert_agreed(shared)
    assert_identical({name: saved[name] for name in shared}, shared)
    assert not np.array_equal(shared["transformer.wte.weight"], run.weights["transformer.wte.weight"])


@case(ON_TWO, LIBRARIES, [GRADIENTS, UPDATES])
def the_log_has_the_bytes(folder, library, spec):
    run = straight(folder, library, spec)
    if RANK == 0:
        sent, saved = run.logged["grace_sent_bytes"], run.logged["grace_saved_bytes"]
        assert sent + saved == run.grace.stats()["dense_bytes"] and 0 < 4 * sent < sent + saved


@case(ON_TWO, LIBRARIES, [GRADIENTS, UPDATES])
def a_checkpoint_from_without_us_resumes_and_the_reverse(folder, library, spec):
    straight(folder, library, WITHOUT), straight(folder, library, spec)
    run = resumed(folder, library, spec, WITHOUT)
    assert run.grace.stats()["steps"] == STEPS - SAVED_AT
    assert_agreed(run.weights)
    assert_agreed(resumed(folder, library, WITHOUT, spec).weights)


@case(ON_TWO, LIBRARIES)
def a_checkpoint_of_another_spec_resumes_with_a_warning(folder, library):
    straight(folder, library, GRADIENTS)
    with warnings_given() as messages:
        run = resumed(folder, library, UPDATES, GRADIENTS)
    assert len(ours(messages)) == 1 and "is dropped" in ours(messages)[0]
    assert_agreed(run.weights)


def _edited_copy(folder, name, edit):
    copy = folder / name
    if RANK == 0:
        shutil.copytree(Accelerate.checkpoint(place(folder, "accelerate", UPDATES)), copy)
        edit(copy)
    meet()
    return partial(Accelerate, UPDATES, folder / "resumed", copy)


@case(ON_TWO)
def files_that_are_missing_damaged_or_stale(folder):
    straight(folder, "accelerate", UPDATES)
    with warnings_given() as messages:
        assert_agreed(_edited_copy(folder, "missing", lambda copy: (copy / "grace_state_1_of_2.pt").unlink())().weights)
    assert ["only 1 of its 2" in each for each in ours(messages)] == [True] * RANK

    def cut_short(copy):
        for file in copy.glob("grace_state*"):
            file.write_bytes(file.read_bytes()[:999])

    assert "cannot be read" in error_of(_edited_copy(folder, "damaged", cut_short))
    dense = straight(folder, "accelerate", WITHOUT)
    overwrite = partial(shutil.copytree, Accelerate.checkpoint(dense.folder), dirs_exist_ok=True)
    with warnings_given() as messages:
        run = _edited_copy(folder, "stale", overwrite)()
    assert "other weights" in ours(messages)[0]
    assert_identical(run.weights, resumed(folder, "accelerate", UPDATES, WITHOUT).weights)


@case(ON_TWO, [GRADIENTS, UPDATES])
def trainer_evaluates_first_loads_the_best_and_trains_again(folder, spec):
    from grace_dl.integrations.transformers import enable

    class Twice(Transformers):
        def train(self):
            trainer = self.make_trainer(
                load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True
            )
            grace = enable(trainer, spec)
            assert "already" in error_of(lambda: enable(trainer, spec))
            trainer.evaluate()
            trainer.train()
            best = arrays(self.saved_model(self.folder))
            assert_identical(trained(self.model), {name: best[name] for name in trained(self.model)})
            trainer.train()
            assert grace.stats()["steps"] == 2 * STEPS
            # Or Accelerate would not wrap it for the next trainer.
            del self.model._is_accelerate_prepared
            self.steps = 12
            with warnings_given() as messages:
                self.make_trainer().train()
            assert not any("drift apart" in each for each in messages)

    assert_agreed(Twice(spec, folder / f"twice {spec}").weights)


@case(ON_TWO)
def lightning_with_two_optimizers_and_a_checkpoint_of_weights(folder):
    import lightning

    from grace_dl.integrations.lightning import GraceCallback

    class Manual(lightning_module()):
        def __init__(self, model):
            super().__init__(model)
            self.automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.model(**batch).loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            first, *others = self.parameters()
            return torch.optim.SGD([first], 0.1), torch.optim.AdamW(others, 0.01)

    class Saving(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
            with compression.grace.shared_weights():
                self.shared = trained(module)
            assert not np.array_equal(*(each["model.lm_head.weight"] for each in gather(arrays(module.state_dict()))))

    compression, saving, module = GraceCallback(UPDATES), Saving(), Manual(build())
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=[compression, saving], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(EXAMPLES, BATCH))
    saved = arrays(torch.load(folder / "weights.ckpt")["state_dict"])
    assert_identical({name: saved[name] for name in saving.shared}, saving.shared)
    assert compression.grace.stats()["steps"] == 6
    assert_agreed(trained(module))


@case(ON_TWO)
def lightnings_averages_of_weights_are_refused_with_every(folder):
    from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging

    from grace_dl.integrations.lightning import GraceCallback

    class Averaged(Lightning):
        def train(self):
            for averaging in (EMAWeightAveraging(), StochasticWeightAveraging(0.01)):
                fit = self.make_trainer([GraceCallback(self.spec), averaging], max_epochs=2).fit
                message = error_of(
                    partial(fit, lightning_module()(self.model), torch.utils.data.DataLoader(EXAMPLES, 8))
                )
                assert type(averaging).__name__ in message if self.spec == UPDATES else message == "no error"

    for spec in (UPDATES, GRADIENTS):
        assert_agreed(Averaged(spec, folder / "averaged").weights)


@case(ON_TWO)
def a_model_for_the_fine_tuning_example(folder):
    from transformers import ByT5Tokenizer

    if RANK == 0:
        tokenizer = ByT5Tokenizer()
        for part in (tokenizer, build(words=len(tokenizer))):
            part.save_pretrained(folder / "pretrained")
        assert (folder / "pretrained" / "model.safetensors").exists()


def _unsent(grace, model):
    """This rank's, for each tensor."""
    state = grace.state_dict()
    if not grace.exchanges_updates:
        return arrays(state["ranks"][0]["state"]["memory.residuals"])
    own = dict(model.named_parameters())
    return arrays({name: own[name.removeprefix("model.")] - each for name, each in state["updates"]["shared"].items()})


def _saved_unsent(kind, checkpoint):
    if kind is Lightning:
        ranks = torch.load(checkpoint)["grace_dl"]
    else:
        ranks = list(map(torch.load, checkpoint.glob("grace_state*")))
    assert len(ranks) == 2
    if "weights" not in ranks[0]:
        return [arrays(each["grace"]["ranks"][0]["state"]["memory.residuals"]) for each in ranks]
    shared = ranks[0]["grace"]["updates"]["shared"]
    return [arrays({name: each["weights"][name] - shared[name] for name in shared}) for each in ranks]


@case(ON_THREE, LIBRARIES, [GRADIENTS, UPDATES])
def what_two_ranks_had_not_sent_resumes_on_three(folder, library, spec):
    from grace_dl.integrations import resuming

    kind, found, resume = LIBRARIES[library], [], resuming.resume

    def watched(grace, saved):
        resume(grace, saved)
        found.append(_unsent(grace, models[0]))

    models = []
    with mock.patch.object(resuming, "resume", watched), mock.patch.object(kind, "train", _noting(kind.train, models)):
        run = resumed(folder, library, spec, spec)
    first, second = _saved_unsent(kind, run.resume)
    assert_close(found[0], {name: (first[name] + second[name]) / 2 for name in first}, tolerance=1e-7)
    assert any(each.any() for each in found[0].values()) and run.grace.stats()["steps"] == STEPS
    assert_agreed(run.weights)


def _noting(train, models):
    def noted(run):
        models.append(run.model)
        train(run)

    return noted


@case(ON_ONE, LIBRARIES)
def it_does_nothing(folder, library):
    kind = LIBRARIES[library]
    run, without = (kind(spec, folder / f"alone {library} {spec}") for spec in (UPDATES, WITHOUT))
    assert run.grace.is_off and not torch.distributed.is_initialized()
    assert_identical(run.weights, without.weights)
    assert resumed(folder, library, UPDATES, UPDATES).grace.stats()["steps"] == 0


@case(ON_ONE)
def other_set_ups_are_refused_by_name(folder):
    """These need a GPU or DeepSpeed itself to be built, so the trainers only say that they use them."""
    from accelerate import DistributedType
    from lightning.pytorch import strategies

    from grace_dl.integrations import accelerate, lightning, transformers

    run = Transformers(WITHOUT, folder / "refused", steps=1)
    for flag, name in [("is_deepspeed_enabled", "DeepSpeed"), ("is_fsdp_enabled", "FSDP")]:
        with mock.patch.object(run.trainer, flag, True):
            assert name in error_of(partial(transformers.enable, run.trainer, GRADIENTS))
            assert transformers.enable(run.trainer, "off").is_off
    accelerator = run.trainer.accelerator
    for kind, name in [(DistributedType.DEEPSPEED, "DeepSpeed"), (DistributedType.FSDP, "FSDP")]:
        with mock.patch.object(accelerator.state, "distributed_type", kind):
            assert name in error_of(partial(accelerate.enable, accelerator, run.model, GRADIENTS))
    for kind in (strategies.DeepSpeedStrategy, strategies.FSDPStrategy, strategies.ModelParallelStrategy):
        trainer = mock.Mock(strategy=object.__new__(kind))
        assert kind.__name__ in error_of(partial(lightning.GraceCallback(GRADIENTS).setup, trainer, None, "fit"))
