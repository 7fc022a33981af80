# A pod that cannot enforce these does not start.
limits:
  timeout: 30s
  mem: 512M
  cpu: 1
  pids: 256
  tmp: 256M
  disk: 256M
