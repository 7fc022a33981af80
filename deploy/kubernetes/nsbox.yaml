# The default for requests, and their ceiling.
limits:
  timeout: 30s
  tmp: 256M
  disk: 256M
