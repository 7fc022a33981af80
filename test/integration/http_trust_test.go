//go:build linux

package integration

import "testing"

// The clients' tests use a server that does trust its requests.
func TestHTTPTrustsOnlyAPrivateParent(t *testing.T) {
	cli(t, "serve", "--trust-requests").refused(t, "needs --private")
	cli(t, "serve", "--trust-requests", "--private", "--listen", "127.0.0.1:0").refused(t, "no --listen")
}
