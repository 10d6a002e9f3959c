# vLLM with kvrelay. From the repository's root:
#   docker build --file examples/deploy/Dockerfile --tag vllm-kvrelay .
FROM rust:1.95-bullseye AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libclang-dev
COPY --from=ghcr.io/astral-sh/uv:latest /uv /usr/local/bin/
COPY . /kvrelay
RUN uv build --python 3.12 --wheel --out-dir /wheel /kvrelay/python

FROM vllm/vllm-openai:v0.36.0
RUN --mount=from=build,source=/wheel,target=/wheel pip install /wheel/*.whl
