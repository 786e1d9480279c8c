"""Starts the nodes of one job one by one, and prints how they ended. The test's launcher ends what is left."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil

WORKER = "import torch, byteps.torch as bps; bps.init(); print(bps.push_pull(torch.arange(3.0), name='x').tolist())"


def start(role, *command, seconds_to_connect=120):
    variables = {"DMLC_ROLE": role, "DMLC_WORKER_ID": "0", "BYTEPS_CONNECT_TIMEOUT": str(seconds_to_connect)}
    return subprocess.Popen(["bpslaunch", *command], env={**os.environ, **variables})


def once_it_listens(node):
    """A server listens only after it has heard from the scheduler."""
    launcher = psutil.Process(node.pid)
    while node.poll() is None:
        for process in [launcher, *launcher.children(recursive=True)]:
            if any(each.status == psutil.CONN_LISTEN for each in process.net_connections()):
                return process
        time.sleep(0.05)
    sys.exit(f"a node ended with {node.returncode} before it listened")


def slow_nodes(port_holder):
    port_holder.listen()
    early_server = start("server")
    with port_holder, port_holder.accept()[0] as connection:
        connection.recv(4096)
        port_holder.close()
    scheduler = start("scheduler")
    once_it_listens(scheduler)
    impatient_server = start("server", seconds_to_connect=2)
    once_it_listens(impatient_server)
    # Longer than its limit, plus the two seconds after which it asks again.
    time.sleep(5)
    return [start("worker", sys.executable, "-c", WORKER), scheduler, early_server, impatient_server]


def frozen_scheduler(port_holder):
    port_holder.close()
    scheduler = once_it_listens(start("scheduler"))
    server = start("server", seconds_to_connect=2)
    once_it_listens(server)
    scheduler.suspend()
    return [server]


holder = socket.socket()
holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
holder.bind(("127.0.0.1", 0))
os.environ["DMLC_PS_ROOT_PORT"] = str(holder.getsockname()[1])
nodes = {"slow_nodes": slow_nodes, "frozen_scheduler": frozen_scheduler}[sys.argv[1]](holder)
print("statuses:", json.dumps([node.wait() for node in nodes]))
