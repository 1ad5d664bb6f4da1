# Every backend that can share one CUDA environment. See docs/reference/install.md.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# git would refuse /project, the mounted checkout, as it belongs to another user.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git python3-dev python3-venv \
    && git config --system safe.directory /project \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTEST_ALMA_CACHE=/cache HF_HOME=/cache/huggingface

# torch-tensorrt works only with the torch of its own version.
RUN pip install --no-cache-dir torch==2.11.0 torch-tensorrt==2.11.0
COPY pyproject.toml README.md LICENSE /src/
COPY pytest_alma /src/pytest_alma
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[gpu,examples]" torch==2.11.0 pytest-xdist

WORKDIR /project
CMD ["pytest", "--alma-report"]
