# One image for the plugin, the exporter, the daemon and users' pods. From the repository's root:
#
#     docker build --file deploy/Dockerfile --tag localhost/stream-npu:0.2.0 .

# Any image with Python 3.11 or later, its venv module, glibc and libstdc++.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
# pip reads these, to install from a mirror or from a folder of wheels.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
COPY . /source
RUN python3 -m venv /opt/stream-npu \
    && /opt/stream-npu/bin/pip install --quiet --no-cache-dir \
        --constraint /source/constraints.txt '/source[s3]' \
    && /opt/stream-npu/bin/pip uninstall --quiet --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/stream-npu /opt/stream-npu
# With STC_STATE_DIR set, a pod that asked for no card is told so, and gets no embedded one.
# Python takes the first of TMPDIR and TEMP that it can write to, so a pod with a read-only root
# and no volume at /tmp keeps its temporary files in /dev/shm.
ENV PATH=/opt/stream-npu/bin:${PATH} \
    STC_STATE_DIR=/var/lib/stream-npu \
    HOME=/tmp \
    TMPDIR=/tmp \
    TEMP=/dev/shm \
    PYTHONUNBUFFERED=1
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["stc"]
