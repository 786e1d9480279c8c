# Every image of grace_dl. docs/images.md has the commands.
# BASE is any Debian or Ubuntu image. Its own python3 is used if it has one, and the distribution's otherwise.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG CUDA_TOOLKIT=


# The largest layers. Nothing in them depends on our sources, so a new release reuses them.
FROM ${BASE} AS frameworks
COPY docker/apt-install /usr/local/sbin/
# The ssh server's package makes host keys, which every copy of the image would share.
RUN { command -v python3 || apt-install python3-venv; } \
    && apt-install ca-certificates libgomp1 libnuma1 libquadmath0 libzmq5 openssh-client openssh-server \
    && rm /etc/ssh/ssh_host_* \
    && useradd --create-home --uid 1000 --non-unique --password '*' --shell /bin/bash grace \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

ARG CUDA_TOOLKIT
ARG STACK=torch
# Any page or folder with torch's CPU wheel. If it has none, pip takes the far larger CUDA build.
ARG TORCH_CPU_WHEELS=https://download.pytorch.org/whl/cpu/torch/
COPY requirements/${STACK}.txt /opt/requirements.txt
# Triton compiles for the card that it meets, and needs a C compiler for its launcher.
RUN if [ -n "$CUDA_TOOLKIT" ]; then apt-install gcc libc6-dev python3-dev; \
    elif [ "$STACK" = torch ]; then export PIP_FIND_LINKS="$TORCH_CPU_WHEELS"; fi \
    && pip install --no-cache-dir --requirement /opt/requirements.txt numba


# Lends nvcc to the build, or an empty folder. NCCL and CUDA's libraries are those that pip installs with torch.
FROM ${CUDA_TOOLKIT:-${BASE}} AS toolkit
RUN mkdir -p /usr/local/cuda


FROM frameworks AS compilers
RUN apt-install ccache cmake g++ libnuma-dev libzmq3-dev make python3-dev


FROM compilers AS build
ARG CUDA_TOOLKIT
ARG STACK=torch
ENV LANG=C.UTF-8
COPY . /source
RUN --mount=type=cache,target=/root/.cache \
    --mount=type=bind,from=toolkit,source=/usr/local/cuda,target=/usr/local/cuda \
    pip wheel --no-deps --wheel-dir /wheels /source \
    && pip install /wheels/*.whl \
    && if [ -n "$CUDA_TOOLKIT" ]; then device=--gpu; else device=--cpu; fi \
    && if [ "$STACK" = legacy ]; then set -- horovod==0.18.2; else set -- horovod byteps; fi \
    && for upstream; do grace-dl build "$upstream" "$device" --wheel-dir /wheels --no-install || exit; done


FROM frameworks
ENV LANG=C.UTF-8 NUMBA_CACHE_DIR=/var/cache/numba
# The wheels stay in the image, for nodes that run no containers.
COPY --from=build /wheels/ /opt/wheelhouse/
RUN --mount=type=cache,target=/root/.cache --mount=type=bind,source=docker,target=/mnt/docker \
    pip install --no-cache-dir /opt/wheelhouse/*.whl && /mnt/docker/compile_kernels.sh
COPY docker/with-ssh /usr/local/bin/
COPY --chown=1000:1000 examples/ /home/grace/examples/
LABEL org.opencontainers.image.title=grace_dl org.opencontainers.image.licenses=Apache-2.0
USER 1000
ENV HOME=/home/grace
WORKDIR /home/grace
CMD ["grace-dl", "doctor"]
