# Any base with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/batchwire
WORKDIR /src
COPY pyproject.toml requirements-dev.txt README.md ./
COPY proto proto
COPY service service
COPY client client
# Add delta, iceberg or lance to read such tables.
ARG EXTRAS=audio,images,text,video
# As constraints, the pins choose versions and add no package. Both secrets are optional: they
# are for a private index, and stay out of every layer.
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf \
    --mount=type=secret,id=certificates,target=/run/secrets/certificates \
    if [ -s /run/secrets/certificates ]; then export PIP_CERT=/run/secrets/certificates; fi \
    && /opt/batchwire/bin/pip install --no-cache-dir --disable-pip-version-check \
        --constraint requirements-dev.txt ".[${EXTRAS}]"

FROM ${BASE}
RUN echo "batchwire:x:10001:10001::/cache:/usr/sbin/nologin" >> /etc/passwd \
    && echo "batchwire:x:10001:" >> /etc/group \
    && install -d -o 10001 -g 10001 /cache \
    && install -d /data
COPY --from=build /opt/batchwire /opt/batchwire
COPY --chmod=644 deploy/healthcheck.py /opt/batchwire/healthcheck.py
# TMPDIR is the volume's root because it must exist, and a mounted volume may start empty.
ENV PATH=/opt/batchwire/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    HOME=/cache \
    TMPDIR=/cache \
    HF_HOME=/cache/huggingface \
    BATCHWIRE_CACHE_DIR=/cache/datasets \
    BATCHWIRE_HOST=0.0.0.0
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
VOLUME /cache
EXPOSE 50051 50052 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s \
    CMD ["python", "-I", "-B", "/opt/batchwire/healthcheck.py"]
ENTRYPOINT ["batchwire"]
CMD ["serve"]
