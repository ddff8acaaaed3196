# The sidecar, without PyTorch:  docker build --tag kvgauge:0.1.0 .
# serve-model and the demo:      docker build --tag kvgauge-engine:0.1.0 --target engine .
ARG BASE=python:3.11-slim

FROM ${BASE} AS source
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/kvgauge
WORKDIR /source
COPY . .

FROM source AS build-engine
RUN /opt/kvgauge/bin/pip install --constraint constraints.txt '.[serve-model]'

FROM source AS build-sidecar
RUN /opt/kvgauge/bin/pip install --constraint constraints.txt . && /opt/kvgauge/bin/pip uninstall --yes pip setuptools

FROM ${BASE} AS runtime
ENV PATH=/opt/kvgauge/bin:$PATH
# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["kvgauge"]

FROM runtime AS engine
COPY --from=build-engine /opt/kvgauge /opt/kvgauge
# PyTorch asks for the user's name, and the model is downloaded to its home.
ENV USER=engine HOME=/tmp
# On CUDA, PyTorch would compile some operations with Triton, such as the product in RoPE. That needs a C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
CMD ["demo"]

FROM runtime AS sidecar
COPY --from=build-sidecar /opt/kvgauge /opt/kvgauge
EXPOSE 19840
CMD ["serve"]
