# From the repository's root:  docker build -f deploy/Dockerfile -t tidegate:0.1.0 .
# With --build-arg BASE=vllm/vllm-openai:v0.32.0, the gateway can start vLLM itself.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY . /source
RUN python3 -m venv /opt/tidegate && /opt/tidegate/bin/pip install --no-cache-dir "/source[kubernetes,otel]" \
    && /opt/tidegate/bin/tidegate --version | grep compiled

FROM ${BASE}
COPY --from=build /opt/tidegate /opt/tidegate
RUN ln -s /opt/tidegate/bin/tidegate /usr/local/bin/tidegate \
    && useradd --uid 65532 --user-group --create-home --home-dir /var/lib/tidegate tidegate
USER 65532:65532
ENV HOME=/var/lib/tidegate
WORKDIR /var/lib/tidegate
EXPOSE 8080 8081
ENTRYPOINT ["tidegate"]
CMD ["serve", "--config", "/etc/tidegate/tidegate.yaml"]
