# vLLM with kvrelay. From the repository's root:
#   docker build --file examples/deploy/Dockerfile --tag vllm-kvrelay .
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libclang-dev python3-pip python3-venv
COPY . /kvrelay
RUN /kvrelay/scripts/build-wheel /wheel

FROM vllm/vllm-openai:v0.36.0
RUN --mount=from=build,source=/wheel,target=/wheel pip install /wheel/*.whl
