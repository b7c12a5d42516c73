ARG BASE_IMAGE=python:3.11-slim
FROM $BASE_IMAGE
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision
# For a mirror of PyPI. pip reads it from the environment.
ARG PIP_INDEX_URL
COPY pyproject.toml README.md /src/
COPY fedsift /src/fedsift
RUN pip install --no-cache-dir /src && rm -r /src
RUN useradd --uid 1000 fedsift && install -d -o fedsift /data /site /server/runs
# Compose may run it as the owner of the mounted folders, who has no home or name here.
ENV HOME=/tmp USER=fedsift
USER 1000
CMD ["fedsift", "--help"]
