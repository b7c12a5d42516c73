FROM python:3.11-slim
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch torchvision
COPY pyproject.toml README.md /src/
COPY fedsift /src/fedsift
RUN pip install --no-cache-dir /src && rm -r /src
RUN useradd --uid 1000 fedsift && install -d -o fedsift /data /site /server/runs
# Compose may run it as the owner of the mounted folders, who has no home or name here.
ENV HOME=/tmp USER=fedsift
USER 1000
CMD ["fedsift", "--help"]
