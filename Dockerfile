ARG BUILD_IMAGE=rust:1.95-bookworm
# It needs glibc, because the agent loads the host's driver libraries.
ARG BASE_IMAGE=debian:bookworm-slim
# An image that holds a ready /oarlock can take the place of the build stage.
ARG BINARY_IMAGE=build

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin oarlock && cp target/release/oarlock /oarlock

FROM ${BINARY_IMAGE} AS binary

FROM ${BASE_IMAGE}
COPY --from=binary /oarlock /usr/local/bin/oarlock
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/oarlock"]
