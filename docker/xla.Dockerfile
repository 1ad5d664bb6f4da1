# OpenXLA on the CPU, which needs an older torch. See docs/reference/install.md.
FROM python:3.11-slim-bookworm

# git would refuse /project, the mounted checkout, as it belongs to another user.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git \
    && git config --system safe.directory /project \
    && rm -rf /var/lib/apt/lists/*
ENV PYTEST_ALMA_CACHE=/cache HF_HOME=/cache/huggingface PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1

# On Linux, pip's default index has torch's CUDA build, which is several GB larger.
ARG TORCH_INDEX_URL=""
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+"--index-url=$TORCH_INDEX_URL"} torch==2.9.1
COPY pyproject.toml README.md LICENSE /src/
COPY pytest_alma /src/pytest_alma
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[xla,examples]" pytest-xdist

WORKDIR /project
CMD ["pytest", "--alma-report"]
