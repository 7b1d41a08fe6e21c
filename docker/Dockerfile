# From the repository's root: docker build -f docker/Dockerfile -t weir .
FROM rust:1.95.0-slim-trixie AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libssl-dev make pkg-config zlib1g-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /weir
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/weir/target \
    cargo install --locked --path . --root /out \
    && strip /out/bin/weir

FROM debian:13.1-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3t64 zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/bin/weir /usr/local/bin/weir
COPY LICENSE /usr/share/doc/weir/LICENSE
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV WEIR_HTTP_ADDR=0.0.0.0:9464
EXPOSE 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["weir", "health"]
ENTRYPOINT ["weir"]
