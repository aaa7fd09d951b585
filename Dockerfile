# docker build -t tailrace .
# With --build-context wheels=dist, it takes the wheel that scripts/build-wheel has made, and compiles nothing.
FROM mambaorg/micromamba:2.3.3 AS micromamba

FROM debian:12-slim AS build
COPY --from=micromamba /bin/micromamba /usr/local/bin/
# Debian keeps only its latest version of a package, so a pinned one would soon fail.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
ARG TAILRACE_CUDA_ARCHS
RUN scripts/build-wheel 3.11

FROM scratch AS wheels
COPY --from=build /source/dist/ /

FROM debian:12-slim
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv tini \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/tailrace/bin:$PATH
ARG EXTRAS=cuda12,otel,video
# Ours comes from the wheels alone, and then its dependencies from the index.
# hadolint ignore=DL3013
RUN --mount=type=bind,from=wheels,target=/wheels \
    python3 -m venv /opt/tailrace \
    && pip install --no-cache-dir --no-index --no-deps --find-links /wheels tailrace \
    && pip install --no-cache-dir --only-binary :all: "tailrace[$EXTRAS]"

# A volume that is mounted on the cache takes this folder's owner.
RUN useradd --uid 1000 --create-home tailrace && install -d -o tailrace -g tailrace /home/tailrace/.cache
USER 1000:1000
WORKDIR /home/tailrace
# Some clusters mount the driver's libraries there, and do not tell the loader.
ENV HOME=/home/tailrace LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 23333
# Process 1 ignores a signal that it has no handler for, so SIGTERM would not stop a load.
ENTRYPOINT ["tini", "--", "tailrace"]
CMD ["--help"]
