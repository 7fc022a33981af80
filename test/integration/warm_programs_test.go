//go:build linux

package integration

// A sample is a program whose warm and cold runs have to agree.
type sample struct {
	name, code string
	stdin      string
	env        []string

	// files are written to the workspace first. What is then in "out" is compared too.
	files map[string]string

	// cold says that the warm interpreter has to turn it down.
	cold bool
}

var pythonSamples = []sample{
	{name: "identity", code: `import sys, os
print(__name__, sorted(globals()), globals().get("__file__"), type(__loader__), __spec__, __package__, sys.argv)
print(getattr(sys, "orig_argv", 0), sys.path, sys.flags, sys.executable, sys.getprofile(), sys.getrecursionlimit())
print(sorted(os.environ.items()), type(os.environ), os.listdir("/proc/self/fd"), os.listdir("/tmp"), os.listdir())
print(sys.stdout.encoding, sys.stdout.write_through, sys.stdin.isatty(), os.fstat(0).st_mode >> 12)`},
	{name: "stack", code: "import sys, traceback, warnings\nprint(sys._getframe().f_back)\ntraceback.print_stack()\nwarnings.warn('w', stacklevel=2)"},
	{name: "recursion", code: "def f(n):\n try: return f(n + 1)\n except RecursionError: return n\nprint(f(0))"},
	{name: "stdin", code: "import sys; print(input('? '), len(sys.stdin.read()))", stdin: "é\n" + string(make([]byte, 200_000))},
	{name: "no stdin", code: "input()"},
	{name: "chained exception", code: "def f(): 1 / 0\ntry: f()\nexcept Exception as e: raise ValueError('é') from e"},
	{name: "exit code", code: "import sys; print('a', end=''); sys.exit(3)"},
	{name: "exit message", code: "raise SystemExit('bye')"},
	{name: "interrupt", code: "import os, time; os.kill(os.getpid(), 2); time.sleep(9)"},
	{name: "crash", code: "import os; os.abort()"},
	{name: "order of streams", code: "import sys\nfor i in range(50): print(i, file=[sys.stdout, sys.stderr][i % 2])"},
	{name: "threads and atexit", code: `import atexit, threading, time
atexit.register(print, "last"); atexit.register(lambda: 1 / 0 if False else print("first"))
threading.Timer(0.02, print, ["thread"]).start()
threading.Thread(target=time.sleep, args=(99,), daemon=True).start()`},
	{name: "unclosed file", code: "def cycle(): pass\nf = open('out', 'w'); f.write('kept')"},
	{name: "unclosed file on exit", code: "def cycle(): pass\nimport json; json.f = open('out', 'w'); json.f.write('kept'); exit(2)"},
	{name: "finalizers", code: `class A:
    def __del__(self): print("del", word)
def g():
    try: yield
    finally: print("generator")
word = "w"; a = A(); a.me = a; it = g(); next(it)`},
	{name: "weak reference", code: "import weakref\nclass A: pass\na = A(); import os; os.r = weakref.ref(a, lambda _, w=os.write: w(1, b'gone'))"},
	{name: "own stdout", code: "import io, sys; sys.stdout = io.TextIOWrapper(open(1, 'wb', closefd=False)); print('buffered')"},
	{name: "broken stdout", code: "import os, sys\nclass S:\n def flush(s): raise OSError('no')\n def __repr__(s): return 'S'\nsys.stdout = S()"},
	{name: "C stdio", code: "import ctypes; c = ctypes.CDLL(None); c.fopen.restype = ctypes.c_void_p; c.fputs(b'kept', ctypes.c_void_p(c.fopen(b'out', b'w')))"},
	{name: "database", code: "import sqlite3; c = sqlite3.connect('db'); c.execute('pragma journal_mode=wal'); c.execute('create table t(a)')"},
	{name: "processes", code: `import concurrent.futures as f, os, pickle, subprocess, sys
def square(n): return n * n
if __name__ == "__main__":
    print(list(f.ProcessPoolExecutor(2).map(abs, [-1, -2])), pickle.loads(pickle.dumps(square))(3))
    subprocess.run([sys.executable, "-c", "import os; print(os.environ.get('PYTHONPATH'))"])
    if os.fork(): os.wait()
    print("end")`},
	{name: "seeded random", code: "import random; random.seed(1); print(random.random())"},
	{name: "neighbour", code: "import helper; print(helper.x)", files: map[string]string{"helper.py": "x = 1"}},
	{name: "variable", code: "import os; print(os.environ['A']); os.system('echo $A')", env: []string{"A=b=é"}},
	{name: "start-up variable", code: "import sys; print(sys.flags.optimize)", env: []string{"PYTHONOPTIMIZE=2"}, cold: true},
	{name: "syntax error", code: "def (", cold: true},
	{name: "syntax warning", code: "print(1 is 1)", cold: true},
}

// preloadedPythonSamples run with json and numpy preloaded.
var preloadedPythonSamples = []sample{
	{name: "numpy", code: "import numpy; print(numpy.arange(4).sum())"},
	{name: "numpy's file", code: "import numpy; numpy.f = open('out', 'w'); numpy.savetxt(numpy.f, [1])"},
	{name: "numpy's failure", code: "import numpy; numpy.zeros(2).reshape(3)"},
	{name: "C stdio", code: "import ctypes; c = ctypes.CDLL(None); c.fopen.restype = ctypes.c_void_p; c.fputs(b'kept', ctypes.c_void_p(c.fopen(b'out', b'w')))"},
	{name: "variable", code: "import os; print(os.environ['A'])", env: []string{"A=b"}},
	{name: "numpy's variable", code: "import numpy", env: []string{"NUMPY_MADVISE_HUGEPAGE=0"}, cold: true},
	{name: "shadowed module", code: "import json; print(json.mine)", files: map[string]string{"json.py": "mine = 1"}, cold: true},
}

var nodeSamples = []sample{
	{name: "identity", code: `const fs = require("fs");
console.log(process.argv, process.execArgv, process._eval, require.main?.id, __filename, __dirname, module.id, module.paths, this === globalThis);
console.log(Object.getOwnPropertyNames(globalThis).sort().join(), Object.keys(require.cache), { ...process.env }, fs.readdirSync("/tmp"), fs.fstatSync(0).isFIFO());
setTimeout(() => console.log(typeof module))`},
	{name: "order of tasks", code: `setImmediate(() => console.log("immediate")); Promise.resolve().then(() => console.log("promise"));
process.nextTick(() => console.log("tick")); console.log("sync"); process.on("beforeExit", () => console.log("before")).on("exit", c => console.log(c))`},
	{name: "stdin", code: "let n = 0; process.stdin.on('data', d => n += d.length).on('end', () => console.log(n))", stdin: string(make([]byte, 200_000))},
	{name: "stdin at once", code: "console.log(require('fs').readFileSync(0, 'utf8'))", stdin: "é"},
	{name: "exception", code: "function f() { throw new TypeError('é') }\nf()"},
	{name: "thrown value", code: "throw 5"},
	{name: "caught by handler", code: "process.on('uncaughtException', e => console.log(e.message)); setTimeout(() => console.log('on')); null.x"},
	{name: "rejection", code: "(async () => { await 1; throw new Error('no') })()"},
	{name: "exit code", code: "process.stdout.write('a'); process.exitCode = 3"},
	{name: "exit at once", code: "console.log('x'.repeat(30000)); process.exit(4)"},
	{name: "signal", code: "process.kill(process.pid, 'SIGTERM'); setTimeout(() => {}, 9000)"},
	{name: "order of streams", code: "for (let i = 0; i < 50; i++) (i % 2 ? console.error : console.log)(i)"},
	{name: "unclosed file", code: "require('fs').createWriteStream('out').write('kept')"},
	{name: "children", code: "const c = require('child_process'); c.execSync('echo a; echo b >&2', {stdio: 'inherit'}); c.fork('helper.js')",
		files: map[string]string{"helper.js": "console.log('forked', process.execArgv)"}},
	{name: "neighbour", code: "console.log(require('./helper').x); require('./missing')", files: map[string]string{"helper.js": "exports.x = 1"}},
	{name: "variable", code: "console.log(process.env.A)", env: []string{"A=b=é"}},
	{name: "start-up variable", code: "console.log(new Date(0).getHours())", env: []string{"TZ=Asia/Tokyo"}, cold: true},
	{name: "package.json", code: "console.log(typeof require)", files: map[string]string{"package.json": `{"type": "module"}`}, cold: true},
}

// nodeCodeSamples are turned down only as code, since a file goes through Node's own loader.
var nodeCodeSamples = []sample{
	{name: "syntax error", code: "function (", cold: true},
	{name: "module", code: "import os from 'node:os'; console.log(await os.EOL.length)", cold: true},
	{name: "dynamic import", code: "import('node:os').then(os => console.log(os.EOL.length))", cold: true},
	{name: "crypto", code: "console.log(typeof crypto.createHash)", cold: true},
}
