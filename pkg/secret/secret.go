// Package secret starts the proxy that lets a workload use a secret without
// seeing it. The workload holds a placeholder; the proxy ends its HTTPS
// connections to the secret's host, and swaps the value into request headers.
//
// The proxy needs TLS and HTTP, which would slow the start of every sandbox if
// they were linked here. So it runs in a child, nsboxd, unless the program
// imports package proxy.
package secret

import (
	"context"
	"net"
)

// A Binding lets one host receive one value.
type Binding struct {
	// Host is a name in lower case, with no final dot.
	Host        string
	Placeholder string
	Value       []byte
}

// Placeholder returns what stands for the secret called name. It is the same in
// every sandbox, so a file that holds it still works in a snapshot.
func Placeholder(name string) string { return "nsbox-secret-" + name + "-placeholder" }

// Dial connects to port 443 of host, if the sandbox's policy allows that.
type Dial func(ctx context.Context, host string) (*net.TCPConn, error)

// A Proxy serves one sandbox.
type Proxy interface {
	// CA waits for the proxy to start, and returns the PEM certificate that the
	// workload must trust. Call it once.
	CA(ctx context.Context) ([]byte, error)

	// Serve answers a connection that the workload made to host, until it ends.
	Serve(conn *net.TCPConn, host string)

	// Close ends every connection.
	Close() error
}

var linked func([]Binding, Dial) (Proxy, error)

// Link makes proxies run in this process. Package proxy calls it when imported.
func Link(start func([]Binding, Dial) (Proxy, error)) { linked = start }
