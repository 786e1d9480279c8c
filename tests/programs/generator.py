"""From a seed to a training program. It draws only combinations that also run without grace_dl.

A program runs on two or three ranks of DDP, Horovod or BytePS. It combines unusual models, unused heads, optimizers,
accumulation, loss scaling with overflows, clipping, DDP's options, `torch.compile`, uneven inputs, a resume and a
method.
"""

import random
from dataclasses import dataclass, field

LOSSLESS = [
    *("none", "none,communicator=allgather", "topk:1", "topk:1,communicator=broadcast", "randomk:1", "threshold:0"),
    *("dgc:1,momentum=0", "powersgd:64", "topk:0.1,skip=100000", "qsgd,warmup_steps=1000"),
]
#: Promise 3 applies to these.
WITH_RESIDUAL = [
    *("topk:0.1", "topk:0.02", "randomk:0.2", "threshold:0.05", "adaq:0.2", "efsignsgd", "onebit", "u8bit"),
    *("sketch:4", "powersgd:1", "qsgd:3,memory=residual", "terngrad,memory=residual"),
]
OTHERS = "fp16 bf16,memory=residual dgc:0.1 signsgd signum qsgd:15 terngrad natural inceptionn auto".split()
_SLICED = ("topk", "efsignsgd", "onebit", "u8bit", "sketch", "qsgd", "terngrad", "natural", "signsgd", "signum")
HEADS = 3
#: The programs from this seed on exchange updates, and those below it gradients.
FIRST_OF_UPDATES = 1_000_000
#: What these send of an update depends on its values alone, and not on their order or on random numbers.
_BY_VALUE = "none bf16 topk:0.1 topk:0.1,bits=2 topk:0.3,bits=4 threshold:0.01 adaq:0.2 efsignsgd onebit".split()
_OTHERWISE = "randomk:0.2 qsgd:127 natural u8bit sketch:4 powersgd:1 topk:0.1,skip=bias onebit,warmup_steps=2".split()


@dataclass
class Program:
    seed: int
    transport: str
    ranks: int
    spec: str = ""
    is_lossless: bool = False
    conserves: bool = False
    #: Some of: tied, frozen, bfloat16, float64, complex, sparse, channels_last, batch_norm, checkpointed.
    model: list = field(default_factory=list)
    #: Which heads a pass uses: all, fixed, fixed_by_rank, rotating or rotating_by_rank.
    heads: str = "all"
    optimizer: str = "sgd"
    groups: bool = False
    #: Made before or after the wrapping, if at all.
    scheduler: str = ""
    set_to_none: bool = True
    passes: int = 1
    no_sync: bool = False
    #: How the gradients come about: backward, closure or by_hand.
    gradients: str = "backward"
    scaler: bool = False
    #: (step, rank) pairs.
    overflows: list = field(default_factory=list)
    clips: bool = False
    ddp: dict = field(default_factory=dict)
    #: What torch.compile is given: the module, the wrapped model, or a step with its backward pass.
    compiled: str = ""
    #: For each rank.
    steps: list = field(default_factory=list)
    #: DDP's `divide_by_initial_world_size`, if the ranks' steps differ.
    join: object = None
    resume_at: int = 0
    saves_gathered: bool = True
    loads_before_wrapping: bool = False
    #: The steps between two rounds of updates, or 0 if gradients are exchanged.
    every: int = 0
    #: Whether `support/update_rule.py` can say what each round must do.
    follows_rule: bool = False
    #: Whether `enable` gets the module without DDP around it.
    is_plain: bool = False

    def heads_of(self, number, rank):
        """`number` counts the passes."""
        if self.heads == "all":
            return list(range(HEADS))
        return [(number * self.heads.startswith("rotating") + rank * self.heads.endswith("by_rank")) % HEADS]

    def divisor(self, step):
        return sum(step < steps for steps in self.steps) if self.join is False else self.ranks

    @property
    def resumes_exactly(self):
        """`auto` goes by the clock, and Horovod's sums of three ranks depend on how it fused the tensors."""
        return not self.spec.startswith("auto") and (self.transport != "horovod" or self.ranks == 2)


def generate(seed):
    draw = random.Random(seed)

    def chance(probability):
        return draw.random() < probability

    program = Program(seed, draw.choice(["distributed", "distributed", "horovod", "byteps"]), draw.choice([2, 2, 3]))
    _method(program, draw, chance)
    features = {"tied": 0.3, "frozen": 0.3, "bfloat16": 0.2, "float64": 0.15, "sparse": 0.2, "channels_last": 0.3}
    program.model = [name for name, probability in {**features, "batch_norm": 0.3}.items() if chance(probability)]
    program.heads = draw.choice(["all", "all", "fixed", "fixed_by_rank", "rotating", "rotating", "rotating_by_rank"])
    dense_only = ["adam", "adamw", "fused_adamw", "rmsprop"] * ("sparse" not in program.model)
    program.optimizer = draw.choice(["sgd", "momentum", "adagrad", *dense_only])
    program.groups, program.scheduler = chance(0.4), draw.choice(["", "before", "after"])
    program.set_to_none, program.passes, program.clips = chance(0.6), draw.choice([1, 1, 2, 3]), chance(0.3)
    program.steps = [draw.randint(4, 7)] * program.ranks
    program.scaler = chance(0.35)
    if program.scaler:
        program.overflows = [(step, draw.randrange(program.ranks)) for step in range(program.steps[0]) if chance(0.2)]
    elif chance(0.3):
        program.gradients = draw.choice(["closure", "closure" if program.transport == "distributed" else "by_hand"])
    program.compiled = draw.choice(["module", "wrapped", "step"]) if chance(0.04) else ""
    if program.transport == "distributed":
        _ddp_options(program, draw, chance)
    program.resume_at = draw.randint(0, min(program.steps) - 1)
    program.saves_gathered, program.loads_before_wrapping = chance(0.5), chance(0.5)
    if seed >= FIRST_OF_UPDATES:
        _updates(program, draw, chance)
    return program


def _updates(program, draw, chance):
    method, program.every = draw.choice(_BY_VALUE if chance(0.65) else _OTHERWISE), draw.choice([1, 2, 2, 3])
    outer = draw.choice(["", "outer_lr=1", "outer_lr=1", "outer_lr=1.4", "outer_lr=0.7,outer_momentum=0.6"])
    program.is_lossless, program.conserves = False, outer == "outer_lr=1" and method != "bf16"
    program.follows_rule = bool(outer) and method in _BY_VALUE
    words = [method, f"every={program.every}", outer, "overlap=true" * chance(0.5)]
    program.spec = ",".join([*filter(None, words), f"bucket_mb={draw.choice([1e-4, 2e-3, 16])}"])
    program.steps, program.join = [max(program.steps)] * program.ranks, None
    program.is_plain = program.transport == "distributed" and chance(0.25)
    program.no_sync &= not program.is_plain


def _method(program, draw, chance):
    family = draw.choice([LOSSLESS, LOSSLESS, WITH_RESIDUAL, WITH_RESIDUAL, OTHERS])
    program.is_lossless, program.conserves = family is LOSSLESS, family is WITH_RESIDUAL
    words = [draw.choice(family)]
    if not program.is_lossless:
        if words[0].startswith(_SLICED) and chance(0.4):
            routes = ["broadcast"] if program.transport == "byteps" else ["broadcast", "alltoall"]
            words.append(f"communicator={draw.choice(routes)}")
        words += [word for word in ("skip=bias", "warmup_steps=2") if chance(0.2)]
    program.spec = ",".join([*words, f"bucket_mb={draw.choice([1e-4, 2e-3, 16])}"])


def _ddp_options(program, draw, chance):
    options, sparse = program.ddp, "sparse" in program.model
    if not program.heads.startswith("rotating") and chance(0.35):
        options["static_graph"] = True
    elif program.heads != "all" or chance(0.2):
        options["find_unused_parameters"] = True
    if options and program.heads == "fixed" and chance(0.5):
        options["skip_all_reduce_unused_params"] = True
    options.update({name: True for name in ("gradient_as_bucket_view", "batched_grad_copy") if chance(0.3)})
    # Dynamo takes no buckets below 1 MiB.
    options["bucket_cap_mb"] = None if program.compiled else draw.choice([None, 1e-4, 1e-3])
    # A static graph's first pass must exchange.
    program.no_sync = "static_graph" not in options and chance(0.7)
    if not program.scaler and program.optimizer != "fused_adamw" and chance(0.15):
        program.model.append("complex")
    if "find_unused_parameters" not in options and not program.compiled and chance(0.2):
        # Only a static graph lets two reentrant passes reach one parameter.
        program.model += ["checkpointed"] * ("tied" not in program.model or "static_graph" in options)
    can_join = not (sparse or {"static_graph", "skip_all_reduce_unused_params"} & set(options))
    if can_join and chance(0.3):
        program.join, program.no_sync = chance(0.5), True
        program.steps = [steps - draw.randint(0, 3) for steps in program.steps]
        program.overflows = [(step, rank) for step, rank in program.overflows if step < program.steps[rank]]
