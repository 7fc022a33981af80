# From the repository's root: docker build -f deploy/Dockerfile -t nsbox .
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags '-s -w' -o /out/ ./cmd/...

FROM debian:bookworm-slim
# Sandboxes see this image's /usr, so install here what their programs need.
ARG PACKAGES="ca-certificates curl git nodejs python3 python3-matplotlib python3-venv"
RUN apt-get update \
    && apt-get install -y --no-install-recommends $PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/nsbox nsbox \
    && install -d -o nsbox -g nsbox -m 700 /var/lib/nsbox
COPY --from=build /out/ /usr/local/bin/
ENV NSBOX_STATE_DIR=/var/lib/nsbox/state
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["nsbox"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
