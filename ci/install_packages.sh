#!/usr/bin/env bash
# Installs whichever Debian or Ubuntu packages are missing for `make test`, `make test-mpi` or the scripts on images.
set -euo pipefail

case ${1:-tests} in
tests) packages=(build-essential ccache dataset-fashion-mnist dict-gcide git iproute2 openssh-client python3-dev python3-venv) ;;
mpi) packages=(libopenmpi-dev openmpi-bin) ;;
images) packages=(buildah docker-registry iproute2 mmdebstrap openssh-client python3) ;;
*)
    echo "usage: ci/install_packages.sh [tests|mpi|images]" >&2
    exit 2
    ;;
esac

missing=()
for package in "${packages[@]}"; do
    [[ $(dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null) == *'ok installed' ]] || missing+=("$package")
done
if ((${#missing[@]})); then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update --quiet
    "${as_root[@]}" apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
fi
