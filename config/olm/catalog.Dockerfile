# The Operator Framework's opm image, from a registry that you trust.
ARG OPM_IMAGE=operator-framework/opm:latest

FROM ${OPM_IMAGE}
LABEL operators.operatorframework.io.index.configs.v1=/configs
COPY catalog /configs
RUN ["/bin/opm", "serve", "/configs", "--cache-dir=/tmp/cache", "--cache-only"]
ENTRYPOINT ["/bin/opm"]
CMD ["serve", "/configs", "--cache-dir=/tmp/cache"]
