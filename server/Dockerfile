# A worker daemon and the example programs. Build it from the repository's root:
#   docker build -f server/Dockerfile -t tensorex .
ARG BASE=debian:12-slim

# Debian's pyverbs fits Debian's libibverbs and Python, and needs no compiler.
FROM ${BASE} AS system
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3 python3-pyverbs \
 && rm -rf /var/lib/apt/lists/*

FROM system AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3-venv \
 && python3 -m venv --system-site-packages /opt/tensorex
COPY pyproject.toml README.md /src/
COPY tensorex /src/tensorex
COPY client/tensorex_client /src/client/tensorex_client
COPY server/tensorex_server /src/server/tensorex_server
# More for pip to install, such as CuPy.
ARG PACKAGES=
RUN /opt/tensorex/bin/pip install --no-cache-dir /src ${PACKAGES} \
 && /opt/tensorex/bin/pip uninstall --yes pip setuptools

FROM system
# The token's folder is made here so that a volume mounted on it belongs to the user.
RUN groupadd --gid 10001 tensorex \
 && useradd --uid 10001 --gid 10001 --create-home tensorex \
 && install -d -o tensorex -g tensorex -m 700 /home/tensorex/.config /home/tensorex/.config/tensorex
COPY --from=build /opt/tensorex /opt/tensorex
COPY --chown=10001 server/deploy/healthcheck.py client/examples /opt/examples/
ENV PATH=/opt/tensorex/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /opt/examples
USER 10001:10001
CMD ["tensorex", "serve"]
