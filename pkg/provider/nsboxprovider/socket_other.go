//go:build !unix

package nsboxprovider

import (
	"errors"
	"net"
	"os"
)

func socketPair() (*net.UnixConn, *os.File, error) { return nil, nil, errors.ErrUnsupported }
