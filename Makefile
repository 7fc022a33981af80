# `make` builds the binaries, and `make test` checks everything. See docs/testing.md.

# One set of tags for building, testing and linting lets them share Go's cache.
TAGS    := libseccomp,netgo,osusergo
STATIC  := -tags $(TAGS) -ldflags '-s -w -linkmode external -extldflags -static'
SCRIPTS  = $(shell grep -rlE '^\#!.*(/sh|bash| sh)$$' .ci scripts test $(wildcard packaging) --exclude-dir=node_modules)
PYTHON   = $(shell git ls-files '*.py')
TYPED    = $(shell git ls-files '*.py' | grep -vE '(^|/)(tests?|testdata)/|(^|/)test_|^clients/')

# Arguments for the integration tests, such as ARGS='-test.run Memory'.
ARGS ?=

BIN := bin

# A host that has cgroup v2 itself needs no guest.
GUEST := $(if $(wildcard /sys/fs/cgroup/cgroup.controllers),,test-guest test-systemd)

# The manifests are checked by a Kubernetes API server, which Debian does not have.
MANIFESTS := $(if $(shell command -v micromamba || command -v kube-apiserver),test-manifests)

NODE_MODULES := clients/node/node_modules

.NOTPARALLEL:
.PHONY: build deps test test-long test-unit test-binaries test-root test-user test-guest test-systemd test-programs test-packages test-manifests lint cross bench dist clean

# A C library would slow every start, so nsbox leaves custom profiles to nsboxd.
build:
	CGO_ENABLED=0 go build -tags $(TAGS) -ldflags '-s -w' -o $(BIN)/ ./cmd/nsbox
	go build $(STATIC) -o $(BIN)/ ./cmd/nsboxd

deps:
	scripts/install-deps

test: deps lint cross test-unit test-root test-user $(MANIFESTS) $(GUEST)

test-long: export NSBOX_TEST_LONG = 1
test-long: bin/test/debian test test-packages
	KERNEL=6.1 test/run guest $(ARGS)
	SYSTEMD=1 test/guest/run test/guest/systemd-server
	SYSTEMD=1 test/guest/run test/guest/systemd-restore

bin/test/debian: | deps
	mkdir -p $(@D)
	test/debian-image $@

test-unit:
	go test -race -tags $(TAGS) -exec $(CURDIR)/test/offline -timeout 30m $$(go list -tags $(TAGS) ./... | grep -v /test/integration$$)
	CGO_ENABLED=0 go test ./pkg/seccomp

$(NODE_MODULES): clients/node/package-lock.json
	npm ci --prefix $(@D) --ignore-scripts --no-audit --no-fund
	touch $@

test-binaries: build $(NODE_MODULES)
	go test -c $(STATIC) -o bin/test/ ./test/integration ./pkg/cgroup

test-root test-user test-guest: test-%: test-binaries
	test/run $* $(ARGS)

test-systemd: build
	SYSTEMD=1 test/guest/run test/guest/systemd

test-programs: export NSBOX_TEST_LONG = 1
test-programs: deps test-binaries
	test/run root -test.run 'CPython|Ordinary' -test.parallel 4

test-packages: dist
	test/packages

test-manifests:
	test/manifests

lint: $(NODE_MODULES)
	scripts/tool actionlint
	scripts/tool golangci-lint run
	shellcheck $(SCRIPTS)
	$(if $(PYTHON),scripts/tool ruff check $(PYTHON))
	for file in $(TYPED); do scripts/tool mypy --strict --ignore-missing-imports $$file || exit; done
	scripts/tool mypy --strict clients/python/src clients/python/tools
	python3 clients/python/tools/make_sync.py --check
	npm run --silent --prefix clients/node lint

# Nothing built here is run, so it is not optimised.
cross:
	for target in linux/arm64 darwin/arm64 windows/amd64; do \
		CGO_ENABLED=0 GOOS=$${target%/*} GOARCH=$${target#*/} go build -gcflags='all=-N -l -dwarf=false' ./... || exit; \
	done

bench: deps build
	NSBOX_BIN_DIR=$(CURDIR)/bin go run ./test/bench $(ARGS)

dist:
	scripts/dist

clean:
	rm -rf bin dist
