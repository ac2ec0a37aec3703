# From the repository's root: docker build -f deploy/Dockerfile -t hangwatch:0.2.0 .
FROM python:3.12-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/hangwatch && /opt/hangwatch/bin/pip install --no-cache-dir '.[alerts]'

FROM python:3.12-slim
COPY --from=build /opt/hangwatch /opt/hangwatch
RUN install -d -o 65532 -g 65532 /state
# The NVIDIA runtime mounts NVML, and nothing of CUDA, for `utility`.
ENV PATH=/opt/hangwatch/bin:$PATH HANGWATCH_STATE_DIR=/state NVIDIA_DRIVER_CAPABILITIES=utility
USER 65532:65532
EXPOSE 7471 7472
CMD ["hangwatch-coordinator", "--listen", "0.0.0.0:7471"]
