"""Runs the manual's Python blocks for one framework and upstream, which are the arguments.

A block is often a fragment. It finds the names that any training script would have, and then a step is taken with
whatever it left in them.
"""

import atexit
import collections
import contextlib
import importlib
import io
import os
import re
import sys
import types

import numpy as np

from support.launch import serve
from support.manual import python_blocks

FRAMEWORK, UPSTREAM = sys.argv[1:]
hvd = importlib.import_module(f"{UPSTREAM}.{FRAMEWORK}")
hvd.init()
grace_from_params = importlib.import_module(f"grace_dl.{FRAMEWORK}.helper").grace_from_params
INPUTS = np.random.default_rng(hvd.rank()).normal(size=(8, 64)).astype("float32")
TARGETS = np.zeros((8, 256), "float32")


@contextlib.contextmanager
def torch_script(names, block, wraps):
    import torch
    import torch.distributed as dist

    if UPSTREAM == "horovod":
        if not dist.is_initialized():
            dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=hvd.rank(), world_size=hvd.size())
            atexit.register(dist.destroy_process_group)
        # A block may load what rank 0 saved in the one before.
        dist.barrier()
    torch.manual_seed(0)
    # BytePS ties a name to one key for good.
    model = torch.nn.Sequential(collections.OrderedDict({re.sub(r"\W", "_", str(block)): torch.nn.Linear(64, 256)}))
    optimizer, grace = torch.optim.SGD(model.parameters(), lr=0.1), grace_from_params("topk:0.01")
    if not wraps:
        optimizer = hvd.DistributedOptimizer(optimizer, grace, named_parameters=model.named_parameters())
    names.update(torch=torch, dist=dist, DistributedDataParallel=torch.nn.parallel.DistributedDataParallel)
    names.update(model=model, optimizer=optimizer, grace=grace, scaler=torch.amp.GradScaler("cpu"))
    names.update(loss=model(torch.from_numpy(INPUTS)).square().mean(), options={})

    def train(model, optimizer):
        model(torch.from_numpy(INPUTS)).square().mean().backward()
        optimizer.step()

    names["train"] = train
    yield lambda: next(names["model"].parameters()).detach().numpy().copy()
    if wraps and not re.search(r"\.step\(|\btrain\(", block.code):
        train(names["model"], names["optimizer"])


@contextlib.contextmanager
def tensorflow_script(names, block, wraps):
    import keras
    import tensorflow as tf

    from grace_dl.tensorflow import Compressor, Memory

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(256)])
    names.update(Compressor=Compressor, Memory=Memory)
    names.update(tf=tf, keras=keras, model=model, optimizer=keras.optimizers.SGD(0.1))
    names.update(loss="mse", loss_function=keras.losses.MeanSquaredError())
    names.update(data=tf.data.Dataset.from_tensors((INPUTS, TARGETS)))
    yield lambda: model.get_weights()[0]
    if "train_step" in names:
        names["train_step"](INPUTS, TARGETS)


@contextlib.contextmanager
def mxnet_script(names, block, wraps):
    import mxnet as mx

    mx.random.seed(0)
    net = mx.gluon.nn.Dense(256, in_units=64)
    net.initialize()
    net.hybridize()
    with mx.autograd.record():
        loss = net(mx.nd.array(INPUTS)).square()
    loss.backward()
    names.update(mx=mx, net=net, batch_size=len(INPUTS))
    yield lambda: net.weight.data().asnumpy()


def case(block):
    def run():
        wraps = bool(re.search(r"Distributed(Optimizer|Trainer|GradientTape)\(|register_hook\(|enable\(", block.code))
        names = {"__name__": "__main__"}
        names.update(hvd=hvd, bps=hvd, rank=hvd.rank(), path=f"{block.page}.pt", grace_from_params=grace_from_params)
        # A file, since TensorFlow reads the source of a function that it traces.
        script = os.path.abspath(f"{block.page}.{block.line}.{hvd.rank()}.py")
        with open(script, "w") as stream:
            stream.write(block.code)
        with globals()[f"{FRAMEWORK}_script"](names, block, wraps) as weights:
            before = weights()
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(block.code, script, "exec"), names)
        return types.SimpleNamespace(wraps=wraps, before=before, after=weights(), printed=printed.getvalue())

    return run


ours = [block for block, *job in python_blocks() if job == [FRAMEWORK, UPSTREAM] and not block.needs_a_gpu]
serve({str(block): case(block) for block in ours}, hvd.rank())
hvd.shutdown()
