# With TensorRT:  docker build -t inference-farm .
# For the CPU:    docker build -t inference-farm --build-arg EXTRAS=gateway \
#                   --build-arg BUILD_IMAGE=ubuntu:26.04 --build-arg RUN_IMAGE=ubuntu:26.04 .
# Ubuntu 26.04 has the Python of .python-version.
ARG BUILD_IMAGE=nvidia/cuda:13.3.1-devel-ubuntu26.04
ARG RUN_IMAGE=nvidia/cuda:13.3.1-runtime-ubuntu26.04

# pycuda has no wheel: it is compiled here, against the CUDA toolkit.
FROM ${BUILD_IMAGE} AS build
ARG EXTRAS=gpu,gateway
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++ python3-dev python3-venv
WORKDIR /source
COPY setup.cfg pyproject.toml README.md ./
COPY farm farm
COPY broker broker
COPY client client
COPY worker worker
RUN python3 -m venv /opt/farm && /opt/farm/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM ${RUN_IMAGE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home farm \
    && install -d -o farm -g farm /cache
COPY --from=build /opt/farm /opt/farm
ENV PATH=/opt/farm/bin:${PATH} FARM_CACHE=/cache
USER 10001:10001
WORKDIR /home/farm
EXPOSE 5555 8000 8001 9090
# No shell in between, so that SIGTERM reaches the supervisor and it drains.
ENTRYPOINT ["farm"]
CMD ["up"]
