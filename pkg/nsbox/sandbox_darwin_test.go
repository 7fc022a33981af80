package nsbox

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func seatbeltShell(t *testing.T, config Config, script string, args ...string) (string, *Result) {
	t.Helper()
	cmd := Command(t.Context(), config, "bash", append([]string{"-c", script, "bash"}, args...)...)
	output, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.Result, err)
	return strings.TrimSpace(string(output)), cmd.Result
}

func TestSeatbeltConfinesFiles(t *testing.T) {
	dir := filepath.Join(t.TempDir(), `a") (allow default) 数据`)
	require.NoError(t, os.Mkdir(dir, 0o700))
	require.NoError(t, os.WriteFile(dir+"/file", nil, 0o600))
	const script = `exec 2>/dev/null; cat "$1/file" && echo read; touch "$1/new" && echo write; touch own ~/own "$TMPDIR/own" && echo own`
	for want, volumes := range map[string][]Volume{
		"own":              nil,
		"read\nown":        {{Source: dir, ReadOnly: true}},
		"read\nwrite\nown": {{Source: dir}},
	} {
		output, _ := seatbeltShell(t, Config{Volumes: volumes}, script, dir)
		assert.Equal(t, want, output)
	}
}

func TestSeatbeltKeepsTheHostsLoopbackClosed(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	conn, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	for _, open := range []bool{false, true} {
		output, _ := seatbeltShell(t, Config{Network: Network{AllowInternet: open, AllowLocalNetwork: open}},
			fmt.Sprintf("exec 3<>/dev/tcp/127.0.0.1/%d", listener.Addr().(*net.TCPAddr).Port))
		assert.Contains(t, output, "not permitted")
	}
}

func TestSeatbeltPassesOnlyWhatIsListed(t *testing.T) {
	t.Setenv("HOST_ONLY", "leaked")
	leaked, err := syscall.Dup(1)
	require.NoError(t, err)
	defer syscall.Close(leaked)
	output, _ := seatbeltShell(t, Config{Env: []string{"A=b"}}, `echo "$A$HOST_ONLY"; (: >&"$1") 2>/dev/null && echo open`, fmt.Sprint(leaked))
	assert.Equal(t, "b", output)
}

func TestSeatbeltResults(t *testing.T) {
	for script, want := range map[string]Reason{
		"sleep 100 & exit 137":  ReasonExited,
		"kill -9 $$":            ReasonSignaled,
		"sleep 100 & sleep 100": ReasonTimeout,
		"yes":                   ReasonOutputLimit,
	} {
		output, result := seatbeltShell(t, Config{Limits: Limits{Timeout: 2 * time.Second, Output: 100}}, script)
		assert.Equal(t, want, result.Reason, script)
		assert.LessOrEqual(t, len(output), 100)
	}
	assert.Equal(t, ExitNotFound, ExitCode(Command(t.Context(), Config{}, "no-such-program").Run()))
}

func TestSeatbeltStreams(t *testing.T) {
	cmd := Command(t.Context(), Config{}, "cat")
	cmd.Stdin = strings.NewReader("text")
	output, err := cmd.Output()
	require.NoError(t, err)
	assert.Equal(t, "text", string(output))

	cmd = Command(t.Context(), Config{}, "stty", "size")
	cmd.Terminal = &WindowSize{Rows: 11, Cols: 22}
	output, err = cmd.Output()
	require.NoError(t, err)
	assert.Equal(t, "11 22\r\n", string(output))
}

func TestSeatbeltRefusesWhatItCannotEnforce(t *testing.T) {
	for _, config := range []Config{
		{Limits: Limits{Memory: 1 << 30}},
		{Limits: Limits{CPU: 1}},
		{Limits: Limits{CPUTime: time.Second}},
		{Network: Network{AllowInternet: true}},
		{Network: Network{AllowList: []string{"example.org"}}},
		{Volumes: []Volume{{Source: t.TempDir(), Target: "/data"}}},
		{WorkDir: "/src"},
	} {
		_, err := New(t.Context(), config)
		assert.ErrorIs(t, err, errors.ErrUnsupported, "%+v", config)
	}
}

func TestSeatbeltFilesAndClose(t *testing.T) {
	box, err := New(t.Context(), Config{})
	require.NoError(t, err)
	require.NoError(t, box.MkdirAll("a/b", 0o700))
	require.NoError(t, box.WriteFile("a/draft", []byte("text"), 0o600))
	require.NoError(t, box.Rename("a/draft", "a/b/file"))
	require.NoError(t, fstest.TestFS(box.FS(), "a/b/file"))

	require.NoError(t, box.Command(t.Context(), "sh", "-c", "ln -s /etc/hosts link; mkfifo fifo; chmod 500 a/b").Run())
	for _, name := range []string{"link", "fifo", "/etc/hosts", "../home"} {
		_, err := box.Open(name)
		assert.Error(t, err, name)
	}

	sleeper := box.Command(t.Context(), "sleep", "100")
	require.NoError(t, sleeper.Start())
	require.NoError(t, box.Close())
	assert.Error(t, sleeper.Wait())
	assert.Equal(t, ReasonKilled, sleeper.Result.Reason)
	assert.NoDirExists(t, box.Config().WorkDir)
}
