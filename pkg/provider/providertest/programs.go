package providertest

import "github.com/nsbox/nsbox/pkg/provider"

// Programs are the suite's programs in one language.
type Programs struct {
	Language string

	// Echo's value is args. NoValue has none.
	Echo, NoValue string

	// Print writes "out\n" to stdout and "err\n" to stderr.
	Print string

	// BadSyntax has a call of the host function "f" and then does not parse.
	BadSyntax string

	// Throw fails with the message "boom". Recurse overflows the stack. Cycle's
	// value contains itself.
	Throw, Recurse, Cycle string

	// Call's value is the result of calling "f" with args, or "caught: " and
	// the message of the HostError.
	Call string

	// Spin prints "started\n" and then loops. CallForever calls "f" with args,
	// and PrintForever prints. All go on whatever is thrown.
	Spin, CallForever, PrintForever string

	// Allocate fills args MiB of memory.
	Allocate string

	// Remember leaves a mark on the interpreter, and on its files if it has
	// any. Its value is whether there was one already.
	Remember string

	// Connect's value is whether a TCP connection to port args of 127.0.0.1 opens.
	Connect string

	// Idioms maps further programs to the JSON of their values.
	Idioms map[string]string

	// Faults are further programs that fail at run time.
	Faults []string
}

// Python returns the programs in Python 3.
func Python() Programs {
	forever := func(statement string) string {
		return "while True:\n  try: " + statement + "\n  except BaseException: pass"
	}
	return Programs{
		Language:     provider.Python,
		Echo:         "x = args\nx",
		NoValue:      "x = 1",
		Print:        "import sys\nprint('out')\nprint('err', file=sys.stderr)",
		BadSyntax:    "host.call('f')\ndef (",
		Throw:        "raise ValueError('bo' + 'om')",
		Recurse:      "def f(): f()\nf()",
		Cycle:        "x = []\nx.append(x)\nx",
		Call:         "try: x = host.call('f', args)\nexcept HostError as e: x = f'caught: {e}'\nx",
		Spin:         "print('started')\n" + forever("pass"),
		CallForever:  forever("host.call('f', args)"),
		PrintForever: forever("print('x' * 999)"),
		Allocate:     "len(b'x' * (args << 20))",
		Remember: `import os, sys
seen = hasattr(sys, 'mark') or os.path.exists('providertest-mark')
sys.mark = open('providertest-mark', 'w').close()
seen`,
		Connect: "import socket\nsocket.socket().connect_ex(('127.0.0.1', args)) == 0",
		Idioms: map[string]string{
			"":                           "null",
			"\ufeffx = 1\r\nx + 1\r\n":   "2",
			"__name__":                   `"__main__"`,
			"host = args = 1\nhost":      "1",
			"import sys\nsys.exit(0)\n1": "null",
			"def f(x: int): pass\nf.__annotations__['x'] is int": "true",
		},
		Faults: []string{"import sys\nsys.exit(3)", "float('nan')", "eval('(')"},
	}
}

// JavaScript returns the programs in JavaScript.
func JavaScript() Programs {
	forever := func(statement string) string { return "for (;;) try { " + statement + " } catch {}" }
	return Programs{
		Language:     provider.JavaScript,
		Echo:         "const x = args; x",
		NoValue:      "const x = 1",
		Print:        "console.log('out'); console.error('err')",
		BadSyntax:    "host.call('f'); function (",
		Throw:        "throw new Error('bo' + 'om')",
		Recurse:      "function f() { f() } f()",
		Cycle:        "const x = []; x.push(x); x",
		Call:         "try { host.call('f', args) } catch (e) { e instanceof HostError && 'caught: ' + e.message }",
		Spin:         "console.log('started'); " + forever(""),
		CallForever:  forever("host.call('f', args)"),
		PrintForever: forever("console.log('x'.repeat(999))"),
		Allocate:     "new Uint8Array(args * 2 ** 20).fill(1).length",
		Remember: `const files = globalThis.require?.('fs');
const seen = Boolean(Object.mark || files?.existsSync('providertest-mark'));
Object.mark = true; files?.writeFileSync('providertest-mark', ''); seen`,
		Connect: `typeof require === 'function' && new Promise(done => {
	const socket = require('net').connect(args, '127.0.0.1', () => { socket.destroy(); done(true) });
	socket.on('error', () => done(false));
})`,
		Idioms: map[string]string{
			"":                               "null",
			"\ufeffconst x = 1\r\nx + 1\r\n": "2",
			"const host = 1, args = 2; host": "1",
			"const x = []; x.push(x); console.log(x); 1": "1",
			"Promise.resolve(1).then(x => x+1)":          "2",
			"const x = await 1; return x + 1 //":         "2",
		},
		Faults: []string{"new Promise(() => {})", "Promise.reject(new Error('x')); 1", "await 1; throw null", "eval('(')"},
	}
}
