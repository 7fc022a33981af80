module github.com/nsbox/nsbox

go 1.26.0

require (
	github.com/seccomp/libseccomp-golang v0.12.0
	github.com/stretchr/testify v1.12.1
	golang.org/x/net v0.65.0
	golang.org/x/sys v0.51.0
)

require go.yaml.in/yaml/v3 v3.0.5 // indirect
