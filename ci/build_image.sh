#!/usr/bin/env bash
# Builds one variant of docker/Dockerfile with buildah, as localhost/grace_dl:VARIANT. Later options win over ours.
#
#     ci/build_image.sh torch|tensorflow|mxnet|legacy|cuda [OPTION OF `buildah build`]...
#
# Where no registry can be reached, make a base from Debian's packages:
#
#     ci/bootstrap_base.sh localhost/bookworm
#     ci/build_image.sh torch --build-arg BASE=localhost/bookworm --isolation chroot
set -euo pipefail
cd "$(dirname "$0")/.."

variant=${1:-}
case $variant in
torch | tensorflow | mxnet) options=(--build-arg "STACK=$variant") ;;
legacy) options=(--build-arg STACK=legacy --build-arg BASE=docker.io/library/python:3.7-slim-bookworm) ;;
cuda) options=(--build-arg CUDA_TOOLKIT=docker.io/nvidia/cuda:13.0.2-devel-ubuntu22.04) ;;
*)
    echo "usage: ci/build_image.sh torch|tensorflow|mxnet|legacy|cuda [OPTION]..." >&2
    exit 2
    ;;
esac
exec buildah build --file docker/Dockerfile --tag "localhost/grace_dl:$variant" "${options[@]}" "${@:2}" .
