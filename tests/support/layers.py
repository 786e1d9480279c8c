"""Mixes of methods by layer, for any transport."""

import json

from support.promises import assert_same, exchange, fingerprint

#: The main method, and one for each of some tensors.
MIXES = {
    "gathered": ("topk:0.1", {"conv": "qsgd:7", "bias": "efsignsgd", "seven": "dgc:0.3,gradient_clipping=true"}),
    "summed": ("powersgd:2", {"conv": "randomk:0.2", "bias": "fp16", "seven": "bf16,memory=residual"}),
    "varying": ("threshold:0.02", {"conv": "adaq:0.1", "bias": "inceptionn", "scalar": "none"}),
    "alltoall": ("efsignsgd,communicator=alltoall", {"conv": "topk:0.1,communicator=alltoall"}),
    "one of each": (
        "none",
        {"matrix": "topk:0.1,bits=2", "conv": "powersgd:1", "bias": "natural,communicator=broadcast"},
    ),
}


def with_layers(me, spec, layers):
    if all(isinstance(pattern, str) for pattern in layers):
        return me.make(spec, f"layers={json.dumps(layers)}")
    from grace_dl.dist import grace_from_params

    return me.bind(grace_from_params(spec, layers))


def check_each_tensor_gets_its_method(me, mix):
    main, layers = MIXES[mix]
    grace, results = with_layers(me, main, layers), []
    alone = {spec: me.make(spec) for spec in [main, *layers.values()]}
    for step in range(3):
        results.append(exchange(grace, me.gradients(step)))
        expected = {spec: exchange(each, me.gradients(step)) for spec, each in alone.items()}
        for name, result in results[-1].items():
            spec = layers.get(name, main)
            assert_same(me, spec, {name: result}, expected[spec])
    return fingerprint(results)
