ARG BASE_IMAGE=python:3.11-slim

# The dependencies are listed apart from the source, so that a changed fedsift keeps their layers.
FROM $BASE_IMAGE AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; \
project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
onnx = project['optional-dependencies']['onnx']; \
print(*project['dependencies'], *onnx, sep='\n')" > /requirements.txt

FROM $BASE_IMAGE
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision
# For a mirror of PyPI. pip reads it from the environment.
ARG PIP_INDEX_URL
COPY --from=requirements /requirements.txt /
RUN pip install --no-cache-dir --requirement /requirements.txt hatchling
RUN useradd --uid 1000 fedsift && install -d -o fedsift /data /site /server/runs
RUN install -d --mode=777 /copy
COPY pyproject.toml README.md /src/
COPY fedsift /src/fedsift
RUN pip install --no-cache-dir --no-deps --no-build-isolation /src && rm -r /src
# Compose may run it as the owner of the mounted folders, who has no home or name here.
ENV HOME=/tmp USER=fedsift
USER 1000
ENTRYPOINT ["python", "-I", "-m", "fedsift.deploy.docker.entrypoint"]
CMD ["fedsift", "--help"]
