# Build from the repository's root: docker build -f docker/Dockerfile -t lmtrain .
# Add --build-arg EXTRAS=hf,onnx for any of the extras in pyproject.toml.
# torch's wheels bring their own CUDA libraries and NCCL, so the base image only sets up the driver's hooks.
# They are built for CUDA 13, so the host needs driver R580 or later.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# Triton and torch.compile need a compiler and Python's headers when they run.
# Ubuntu drops superseded package versions, so these can't be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ gcc libgomp1 python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/lmtrain
COPY pyproject.toml constraints.txt README.md ./
COPY configs configs
COPY lmtrain lmtrain
ARG EXTRAS=
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

RUN useradd --create-home --uid 10001 trainer \
    && install --directory --owner trainer /workspace
USER 10001
WORKDIR /workspace
ENV PATH=/opt/venv/bin:$PATH
ENTRYPOINT ["lmtrain"]
CMD ["--help"]
