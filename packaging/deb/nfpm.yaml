# scripts/dist runs nfpm from a directory that holds usr/, postinst and prerm.
name: nsbox
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: admin
priority: optional
maintainer: The nsbox project <maintainers@nsbox.invalid>
homepage: https://github.com/nsbox/nsbox
license: MIT
description: |-
  Sandbox for running untrusted code
  nsbox runs a command in fresh Linux namespaces, under cgroup limits, a seccomp
  filter and a network policy. It has a command line, an HTTP API and an MCP server.
contents:
  - src: usr
    dst: /usr
    type: tree
scripts:
  postinstall: postinst
  preremove: prerm
