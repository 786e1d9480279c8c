"""Pushes an image to a registry on loopback, pulls it into an empty store, and trains in it as docs/images.md says.

    python3 -m ci.check_image VARIANT

Run it as root in a checkout, after ci/build_image.sh. It needs Docker Compose, but no Docker engine.
Each container gets a network namespace, as if on its own host. The check fails if a kernel had to be compiled.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ci.containers import Image, Node, finish, output_of, pulled_through_a_registry
from grace_dl.bench.shaped_link import shaped_hosts

COMPOSE_FILE = Path(__file__).parents[1] / "docker" / "compose.yaml"
#: The example that each variant trains under horovodrun, and under bpslaunch if it can without a GPU.
EXAMPLES = {
    "torch": ("horovod_torch.py", "byteps_torch.py"),
    "tensorflow": ("keras_fit.py", "keras_fit.py --upstream byteps"),
    "mxnet": ("mxnet_gluon.py", "mxnet_gluon.py --upstream byteps"),
    "legacy": ("horovod_torch.py", None),
    "cuda": ("horovod_torch.py", None),
}
LOWEST_ACCURACY = 0.85
#: Guessing gives 2.3.
HIGHEST_LOSS = 0.6
TRAINING_VARIABLES = {"NUMBA_DEBUG_CACHE": "1", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


def expect(holds: object, claim: str, evidence: str) -> None:
    if not holds:
        sys.exit(f"{evidence}\nFAILED  {claim}")
    print(f"ok      {claim}", flush=True)


def check_contents(image: Image, variant: str) -> None:
    def shell(line: str) -> str:
        with image.started(Node("inspected", ["sh", "-c", line])) as running:
            return finish(running).strip()

    user = shell("id -u")
    expect(user != "0", "it does not run as root", user)
    compilers = "g++ c++ clang nvcc" if variant == "cuda" else "cc gcc g++ c++ clang nvcc"
    found = shell(f"for name in {compilers}; do command -v $name; done; find /etc/ssh -name 'ssh_host_*'")
    expect(not found, f"it has no ssh host key, and none of {compilers}", found)
    processor = shell("python -c 'import numba; print(numba.config.CPU_NAME)'")
    expect(processor == "haswell", "its kernels are not tied to this processor's model", processor)
    findings = shell("grace-dl doctor || true")
    # BytePS's GPU build is rightly called a problem on a machine without a driver.
    problems = re.findall(r"^PROBLEM(?!.*without an NVIDIA driver)", findings, re.MULTILINE)
    expect("patched, and loads" in findings and not problems, "grace-dl doctor finds every plugin patched", findings)


def check_training(launcher: str, log: str) -> None:
    reported = re.search(r"accuracy ([\d.]+)(%?)", log)
    accuracy = float(reported[1]) / (100 if reported[2] else 1) if reported else 0
    expect(accuracy >= LOWEST_ACCURACY, f"it learns under {launcher}: accuracy {accuracy:.1%}", log)
    check_kernels(log)


def check_kernels(log: str) -> None:
    loaded, compiled = log.count("data loaded from"), log.count("data saved to")
    expect(loaded and not compiled, f"  loading {loaded} kernels and compiling {compiled}", log)


def check_sharded_updates(image: Image) -> None:
    """The example exchanges 2-bit updates between two pairs of FSDP2 ranks."""
    loopback = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    launch = "torchrun --local-addr 127.0.0.1 --nproc-per-node 4 examples/fsdp.py".split()
    with image.started(Node("sharded", launch, loopback, {**TRAINING_VARIABLES, "GLOO_SOCKET_IFNAME": "lo"})) as job:
        log = finish(job)
    reported = re.search(r"steps, loss ([\d.]+)", log)
    loss = float(reported[1]) if reported else float("nan")
    expect(loss <= HIGHEST_LOSS, f"it learns under torchrun, exchanging a sharded model's updates: loss {loss}", log)
    check_kernels(log)


def train_across_two_hosts(image: Image, example: str) -> str:
    with tempfile.TemporaryDirectory() as folder, shaped_hosts(2, 10) as hosts:
        key = Path(folder, "key")
        output_of("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        os.chown(key, 1000, 1000)
        mounts = {"/run/secrets/ssh_key": key}
        slots = ",".join(f"{host.address}:1" for host in hosts)
        launch = ["with-ssh", "horovodrun", "-np", "2", "-H", slots, "python", f"examples/{example}"]
        with image.started(Node("second", ["with-ssh"], hosts[1].enter, mounts=mounts)):
            with image.started(Node("first", launch, hosts[0].enter, TRAINING_VARIABLES, mounts)) as first:
                return finish(first)


def train_as_composed(image: Image, example: str) -> str:
    """Compose reads the file. Its services are started here, so that no Docker engine is needed."""
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    os.environ["TRAIN"] = f"python examples/{example}"
    services = json.loads(output_of(*compose, "--file", COMPOSE_FILE, "config", "--format", "json"))["services"]
    with tempfile.TemporaryDirectory() as folder, shaped_hosts(len(services), 10) as hosts:
        names = Path(folder, "hosts")
        known = [("127.0.0.1", "localhost"), *zip((host.address for host in hosts), services)]
        names.write_text("".join(f"{address} {name}\n" for address, name in known))
        nodes = [
            Node(
                name, each["command"], host.enter, {**TRAINING_VARIABLES, **each["environment"]}, {"/etc/hosts": names}
            )
            for (name, each), host in zip(services.items(), hosts)
        ]
        with image.all_started(nodes) as running:
            return finish(*running)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variant", choices=EXAMPLES, help="the image to check, as given to ci/build_image.sh")
    variant = parser.parse_args().variant
    if os.geteuid():
        parser.error("network namespaces need root: use sudo, for ci/build_image.sh too")
    on_horovod, on_byteps = EXAMPLES[variant]
    try:
        with pulled_through_a_registry(f"localhost/grace_dl:{variant}") as image:
            print(f"{variant}: {image.pulled_bytes / 1e6:.0f} MB to pull, {image.size()} on disk", flush=True)
            check_contents(image, variant)
            check_training("horovodrun, across two hosts", train_across_two_hosts(image, on_horovod))
            if on_byteps:
                check_training("bpslaunch, as docker/compose.yaml says", train_as_composed(image, on_byteps))
            if variant in ("torch", "cuda"):
                check_sharded_updates(image)
    except FileNotFoundError as error:
        sys.exit(f"{error}. This needs Docker Compose, and `ci/install_packages.sh images`.")
    except subprocess.SubprocessError as error:
        sys.exit(f"{getattr(error, 'output', None) or ''}\nFAILED  {error}")


if __name__ == "__main__":
    main()
