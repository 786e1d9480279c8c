"""Digests of what a release computes and saves. To record one, run this file with that checkout first on the path."""

import hashlib
import json

import numpy as np
import torch

from grace_dl.dist import grace_from_params
from grace_dl.transports.in_process import Cluster

#: Without `powersgd`, whose sums of products depend on the processor.
METHODS = """
    none fp16 bf16 topk:0.05 randomk:0.1 threshold:0.03 dgc:0.05 adaq:0.05 signsgd signum efsignsgd onebit qsgd:127
    terngrad natural u8bit sketch:64 inceptionn
""".split()
SPECS = [
    *METHODS,
    *(f"{method},communicator=alltoall" for method in ("topk:0.05", "efsignsgd", "qsgd:3", "signum")),
    *("dgc:0.05,gradient_clipping=true", "qsgd:3,memory=residual,beta=0.5,gamma=2", "bf16,communicator=broadcast"),
    *("topk:0.05,skip=bias,warmup_steps=1", "natural,seed=7,bucket_mb=0.001"),
]
SHAPES = {"conv": (12, 6, 3, 3), "bias": (9,), "matrix": (70, 129), "scalar": ()}


def digest(arrays):
    return hashlib.sha256(b"".join(each.double().numpy().tobytes() for each in arrays)).hexdigest()[:16]


def gradients(rank, step):
    generator = np.random.RandomState([rank, step])
    named = {name: torch.tensor(0.02 * generator.standard_normal(shape)).float() for name, shape in SHAPES.items()}
    return [*named.items(), ("half", named["conv"].half()), ("transposed", named["matrix"].t().double())]


def digests(spec, ranks=3):
    cluster = Cluster(ranks)

    def work(rank):
        grace = grace_from_params(spec)
        grace.bind(cluster.transports[rank])
        results = [mean for step in range(3) for mean in grace.step_all(gradients(rank, step))]
        state = grace.state_dict()["ranks"][0]["state"]
        return digest(results), digest(state[path][name] for path in sorted(state) for name in sorted(state[path]))

    return " ".join(cluster.run(work)[-1])


if __name__ == "__main__":
    print(json.dumps({spec: digests(spec) for spec in SPECS}, indent=0))
