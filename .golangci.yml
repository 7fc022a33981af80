version: "2"

run:
  build-tags: [libseccomp, netgo, osusergo]
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        leaves:
          files: ["**/pkg/{cgroup,mount,netfilter,rootfs,seccomp}/**", "!$test"]
          deny:
            - pkg: github.com/nsbox/nsbox/pkg/nsbox
              desc: pkg/nsbox wires the leaves together, so they cannot import it
    errcheck:
      exclude-functions:
        - golang.org/x/sys/unix.Close
    errorlint:
      # A system call returns a bare Errno.
      comparison: false
  exclusions:
    presets: [std-error-handling]
    paths: [node_modules]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
