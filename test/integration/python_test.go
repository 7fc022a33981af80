//go:build linux

package integration

import (
	"bytes"
	"context"
	"image/png"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/python"
)

func newSession(t *testing.T, config nsbox.Config) (*nsbox.Sandbox, *python.Session) {
	t.Helper()
	box := newBox(t, config)
	session := python.New(box)
	t.Cleanup(func() { require.NoError(t, session.Close()) })
	return box, session
}

func runCell(t *testing.T, session *python.Session, code string, timeout ...time.Duration) *python.Result {
	t.Helper()
	result, err := session.Run(t.Context(), python.Cell{Code: code, Timeout: append(timeout, patience)[0]})
	require.NoError(t, err)
	return result
}

// cellValue requires success with the state intact.
func cellValue(t *testing.T, session *python.Session, code string) string {
	t.Helper()
	result := runCell(t, session, code)
	require.Nil(t, result.Error, code)
	require.False(t, result.StateLost, code)
	if result.Value == nil {
		return "<none>"
	}
	return *result.Value
}

func TestCellsKeepStateAndYieldValues(t *testing.T) {
	box, session := newSession(t, nsbox.Config{})
	require.NoError(t, box.WriteFile("json.py", []byte("raise SystemExit('shadowed')"), 0o644))
	require.NoError(t, box.WriteFile("mine.py", []byte("answer = 42"), 0o644))
	for _, step := range [][2]string{
		{"[name for name in dir() if not name.startswith('__')]", "[]"},
		{"", "<none>"},
		{"x = 6", "<none>"},
		{"\ufeffy = 7\r\nx * y\r\n", "42"},
		{"_ + 1", "43"},
		{"x;", "<none>"},
		{"'数据'", "'数据'"},
		{"__name__", "'__main__'"},
		{"import mine; mine.answer", "42"},
		{"def f(a: int): pass\nf.__annotations__", "{'a': <class 'int'>}"},
		{"import asyncio\nawait asyncio.sleep(0, 'awaited')", "'awaited'"},
		{"asyncio.run(asyncio.sleep(0, 'ran'))", "'ran'"},
		{"import multiprocessing\ndef twice(n): return 2 * n\nwith multiprocessing.Pool(2) as p: r = p.map(twice, [1, 2])\nr", "[2, 4]"},
		{"import os\n'parent' if os.fork() else 'child'", "'parent'"},
		{"len('" + strings.Repeat("a", 3<<20) + "')", "3145728"},
	} {
		assert.Equal(t, step[1], cellValue(t, session, step[0]), "%.80s", step[0])
	}

	result := runCell(t, session, "import sys\nprint('a'); os.system('echo b; echo c >&2'); n = sys.stdout.buffer.write(b'\\xff')")
	assert.Equal(t, "a\nb\n\xff", string(result.Stdout))
	assert.Equal(t, "c\n", string(result.Stderr))
}

func TestCellsOutliveClosedStreams(t *testing.T) {
	_, session := newSession(t, nsbox.Config{})
	const rewrap = "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')\n"
	for _, code := range []string{"import sys; sys.stdout.close(); sys.stderr.close()", "exit()", rewrap + rewrap} {
		runCell(t, session, code)
		result := runCell(t, session, "print('é'); print('b', file=sys.stderr); input()")
		assert.Equal(t, []string{"é\n", "b\n", "EOFError"}, []string{string(result.Stdout), string(result.Stderr), result.Error.Name}, code)
	}
}

func TestCellErrorsAreClean(t *testing.T) {
	_, session := newSession(t, nsbox.Config{})
	cellValue(t, session, "def fail():\n    raise ValueError('bad')")
	assert.Equal(t, &python.Error{Reason: python.ReasonException, Name: "ValueError", Message: "bad", Traceback: `Traceback (most recent call last):
  File "<cell 2>", line 2, in <module>
    fail()
  File "<cell 1>", line 2, in fail
    raise ValueError('bad')
ValueError: bad
`}, runCell(t, session, "kept = 1\nfail()").Error)

	for code, name := range map[string]string{
		"1 +": "SyntaxError", "kept = 2\nreturn": "SyntaxError", "input()": "EOFError", "raise SystemExit(3)": "SystemExit",
		"def r(): r()\nr()": "RecursionError", "await fail()": "ValueError",
	} {
		result := runCell(t, session, code)
		require.NotNil(t, result.Error, code)
		assert.Equal(t, name, result.Error.Name)
		assert.NotRegexp(t, "nsbox|asyncio", result.Error.Traceback)
	}
	assert.Equal(t, "1", cellValue(t, session, "kept"))
}

func TestCellFiguresArePNG(t *testing.T) {
	_, session := newSession(t, nsbox.Config{})
	result := runCell(t, session, "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show(); plt.close()\nplt.bar([1], [2]);")
	require.Nil(t, result.Error)
	assert.NotContains(t, string(result.Stderr), "non-GUI")
	require.Len(t, result.Images, 2)
	for _, data := range result.Images {
		picture, err := png.Decode(bytes.NewReader(data))
		require.NoError(t, err)
		assert.Greater(t, picture.Bounds().Dx(), 100)
	}
	assert.Empty(t, runCell(t, session, "1").Images)
}

func TestCellInterruptsKeepState(t *testing.T) {
	t.Parallel()
	_, session := newSession(t, nsbox.Config{Limits: nsbox.Limits{Output: 4096}})
	cellValue(t, session, "import asyncio, os, time; x = 1")
	for _, code := range []string{"while True: pass", "time.sleep(600)", "os.system('sleep 600')", "await asyncio.sleep(600)"} {
		result := runCell(t, session, "print('began')\n"+code, 200*time.Millisecond)
		require.NotNil(t, result.Error, code)
		assert.Equal(t, python.ReasonTimeout, result.Error.Reason, code)
		assert.Equal(t, "began\n", string(result.Stdout))
		assert.False(t, result.StateLost, code)
	}

	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := session.Run(ctx, python.Cell{Code: "time.sleep(600)"})
	require.ErrorIs(t, err, context.DeadlineExceeded)

	result := runCell(t, session, "print('a' * 1000000)")
	assert.True(t, result.Truncated)
	assert.Len(t, result.Stdout, 4096)
	assert.Equal(t, "1", cellValue(t, session, "x"))
}

func TestCellCPUTime(t *testing.T) {
	_, session := newSession(t, nsbox.Config{Limits: nsbox.Limits{CPUTime: 500 * time.Millisecond}})
	result := runCell(t, session, "x = 1\nwhile True: pass")
	require.NotNil(t, result.Error)
	assert.Equal(t, python.ReasonCPUTime, result.Error.Reason)
	assert.Equal(t, "1", cellValue(t, session, "x"))
}

func TestCellReportsLostState(t *testing.T) {
	t.Parallel()
	_, session := newSession(t, nsbox.Config{Limits: nsbox.Limits{Memory: 64 << 20}})
	for _, c := range []struct {
		code    string
		timeout time.Duration
		reason  python.Reason
	}{
		{"os._exit(3)", patience, python.ReasonCrashed},
		{"os.kill(os.getpid(), signal.SIGKILL)", patience, python.ReasonCrashed},
		{"os.kill(os.getppid(), signal.SIGKILL)\nwhile True: pass", patience, python.ReasonCrashed},
		{"hog = b'a' * (200 << 20)", patience, python.ReasonOOM},
		{"signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)", 300 * time.Millisecond, python.ReasonTimeout},
	} {
		assert.Equal(t, "False", cellValue(t, session, "import os, signal, time; 'x' in dir()"))
		result := runCell(t, session, "x = 1\n"+c.code, c.timeout)
		require.NotNil(t, result.Error, c.code)
		assert.Equal(t, c.reason, result.Error.Reason, c.code)
		assert.True(t, result.StateLost, c.code)
	}
}

func TestCellStateOutlivesItsSession(t *testing.T) {
	box, first := newSession(t, nsbox.Config{})
	pid := cellValue(t, first, "import os; x = 1; os.getpid()")
	require.NoError(t, first.Close())

	second := python.Resume(box, first.State())
	defer second.Close()
	assert.Equal(t, "1", cellValue(t, second, "x"))

	shell(t, box, "kill -9 "+pid+"; while kill -0 "+pid+" 2>/dev/null; do sleep 0.01; done")
	result := runCell(t, second, "x = 2")
	assert.Nil(t, result.Error)
	assert.True(t, result.StateLost, "a death between cells is reported")
	assert.Equal(t, 1, result.Count)

	require.NoError(t, second.Reset(t.Context()))
	assert.Equal(t, "False", cellValue(t, second, "'x' in dir()"))

	require.NoError(t, box.Close())
	_, err := second.Run(t.Context(), python.Cell{Code: "1"})
	require.ErrorIs(t, err, nsbox.ErrClosed)
}
