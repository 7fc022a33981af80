package testnet_test

import (
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/test/testnet"
)

func TestEveryTestHostAnswers(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	for _, addr := range []string{"203.0.113.9", "2001:db8:2::9", testnet.LAN, testnet.LAN6, testnet.LinkLocal, testnet.HostPublic} {
		address := net.JoinHostPort(addr, "7")
		world.Serve(t, address, func(conn net.Conn) { _, _ = io.WriteString(conn, address) })
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		reply, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Equal(t, address, string(reply))
	}

	world.ServeHTTPS(t, "api.example.org", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Host)
	}))
	out, err := exec.Command("curl", "-sS", "--cacert", world.CAFile(t), "https://api.example.org/").CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Equal(t, "api.example.org", string(out))

	if os.Geteuid() != 0 {
		status, err := os.ReadFile("/proc/self/status")
		require.NoError(t, err)
		assert.Contains(t, string(status), "CapEff:\t0000000000000000")
	}
}
