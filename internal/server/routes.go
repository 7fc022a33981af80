//go:build linux

package server

import (
	"net/http"
	"reflect"
	"strings"
)

// A scope says who may call a route.
type scope int

const (
	anyone   scope = iota
	holder         // the operator, or the token of the sandbox in the path
	operator       // the operator alone
)

// A load says how a route's requests are bounded.
type load int

const (
	// work passes the gate.
	work load = iota
	// mixed is work or control, by what the body says. Its handler passes the gate.
	mixed
	// control is brief and passes no gate, so an overloaded server can still be steered.
	control
	// watch only waits. It passes no gate, and a drain ends it.
	watch
)

// A route is one operation. Its types are its handler's, so its description
// cannot drift from what it does.
type route struct {
	method, path, name, summary string
	scope                       scope
	load                        load
	replies                     []reply

	// input is read from the query, or with jsonBody from the body.
	input    reflect.Type
	jsonBody bool

	// rawBody is the media type of a body that the handler reads itself.
	rawBody string

	serve func(*call) error
}

type reply struct {
	status    int
	mediaType string
	body      reflect.Type // nil if raw
}

// none is the input of a route that takes nothing, and the output of one that answers 204.
type none struct{}

// written is the output of a handler that writes its own reply.
type written struct{}

const (
	mediaJSON   = "application/json"
	mediaStream = "application/x-ndjson"
	mediaBytes  = "application/octet-stream"
	mediaText   = "text/plain"
)

func define[In, Out any](pattern, name string, scope scope, load load, handle func(*call, In) (Out, error), summary string) *route {
	method, path, _ := strings.Cut(pattern, " ")
	r := &route{method: method, path: path, name: name, summary: summary, scope: scope, load: load}
	r.input, r.jsonBody = reflect.TypeFor[In](), method == http.MethodPost
	output := reflect.TypeFor[Out]()
	switch output {
	case reflect.TypeFor[none]():
		r.replies = []reply{{status: http.StatusNoContent}}
	case reflect.TypeFor[written]():
	default:
		r.replies = []reply{{http.StatusOK, mediaJSON, output}}
	}
	r.serve = func(c *call) error {
		var in In
		if err := c.decode(&in); err != nil {
			return err
		}
		out, err := handle(c, in)
		switch {
		case err != nil || c.status != 0 || len(r.replies) == 0:
		case output == reflect.TypeFor[none]():
			c.WriteHeader(http.StatusNoContent)
		case output != reflect.TypeFor[written]():
			c.writeJSON(r.replies[0].status, out)
		}
		return err
	}
	return r
}

func (r *route) creates() *route {
	r.replies[0].status = http.StatusCreated
	return r
}

func (r *route) takes(mediaType string) *route {
	r.rawBody, r.jsonBody = mediaType, false
	return r
}

// gives adds a reply that the handler writes itself. The body is an example, or nil if raw.
func (r *route) gives(status int, mediaType string, body any) *route {
	r.replies = append(r.replies, reply{status, mediaType, reflect.TypeOf(body)})
	return r
}

func (s *Server) routes() []*route {
	const (
		box = "/v1/sandboxes/{id}"
		job = box + "/commands/{command}"
		ok  = http.StatusOK
	)
	return []*route{
		define("POST /v1/run", "run", operator, work, s.run, "Run one program in a fresh sandbox").gives(ok, mediaStream, event{}),

		define("POST /v1/sandboxes", "createSandbox", operator, work, s.createSandbox, "Start a long-lived sandbox").creates(),
		define("GET /v1/sandboxes", "listSandboxes", operator, control, s.listSandboxes, "List the sandboxes"),
		define("GET "+box, "getSandbox", holder, control, s.getSandbox, "Get a sandbox's status"),
		define("DELETE "+box, "removeSandbox", holder, control, s.removeSandbox, "End and remove a sandbox"),
		define("POST "+box+"/wait", "waitSandbox", holder, watch, s.waitSandbox, "Wait for a sandbox to end"),
		define("POST "+box+"/kill", "killSandbox", holder, control, s.killSandbox, "End a sandbox, or signal its main command"),
		define("GET "+box+"/logs", "getSandboxLogs", holder, watch, s.logs, "Read the main command's output").gives(ok, mediaBytes, nil),

		define("POST "+box+"/exec", "exec", holder, work, connected(s.exec), "Run a command in a sandbox").
			gives(ok, mediaStream, event{}).gives(http.StatusAccepted, mediaJSON, jobStatus{}),
		define("GET "+box+"/commands", "listCommands", holder, control, s.listJobs, "List the background commands"),
		define("GET "+job, "getCommand", holder, control, s.getJob, "Get a background command's status"),
		define("POST "+job+"/wait", "waitCommand", holder, watch, s.waitJob, "Wait for a background command to end"),
		define("POST "+job+"/kill", "killCommand", holder, control, s.killJob, "End or signal a background command"),
		define("GET "+job+"/logs", "getCommandLogs", holder, watch, s.logs, "Read a background command's output").gives(ok, mediaBytes, nil),

		define("POST "+box+"/python", "python", holder, work, connected(s.python), "Run a cell in the sandbox's lasting interpreter"),
		define("DELETE "+box+"/python", "resetPython", holder, work, connected(s.resetPython), "End the interpreter and its variables"),

		define("GET "+box+"/files", "download", holder, work, connected(download), "Download a file").
			gives(ok, mediaBytes, nil).gives(http.StatusPartialContent, mediaBytes, nil),
		define("PUT "+box+"/files", "upload", holder, work, connected(upload), "Upload a file").takes(mediaBytes),
		define("DELETE "+box+"/files", "deleteFile", holder, work, connected(deleteFile), "Delete a file or a tree"),
		define("GET "+box+"/files/stat", "statFile", holder, work, connected(statFile), "Describe a file"),
		define("GET "+box+"/files/list", "listFiles", holder, work, connected(listFiles), "List a directory"),
		define("GET "+box+"/files/read", "readLines", holder, work, connected(readLines), "Read lines of a text file"),
		define("POST "+box+"/files/mkdir", "makeDirectory", holder, work, connected(makeDirectory), "Create a directory and its parents"),
		define("POST "+box+"/files/edit", "editFile", holder, work, connected(editFile), "Replace exact text in a file"),
		define("POST "+box+"/files/search", "searchFiles", holder, work, connected(searchFiles), "Search the content of files"),

		define("GET "+box+"/diff", "diff", holder, work, s.diff, "List an overlay's changes"),
		define("GET "+box+"/patch", "patch", holder, work, s.patch, "Get an overlay's changes as a patch").gives(ok, mediaBytes, nil),
		define("POST "+box+"/commit", "commit", operator, work, s.commit, "Apply an overlay's changes to the host"),
		define("POST "+box+"/snapshot", "snapshot", operator, work, s.snapshot, "Keep a sandbox's files under a name").creates(),
		define("GET /v1/snapshots", "listSnapshots", operator, control, s.listSnapshots, "List the snapshots"),
		define("DELETE /v1/snapshots/{name}", "removeSnapshot", operator, work, s.removeSnapshot, "Remove a snapshot"),
		define("GET /v1/images", "listImages", operator, control, s.listImages, "List the images"),
		define("DELETE /v1/images", "removeImage", operator, work, s.removeImage, "Remove an image"),
		define("POST /v1/images/pull", "pullImage", operator, work, s.pullImage, "Pull an image from a registry"),
		define("POST /v1/images/import", "importImage", operator, work, s.importImage, "Import an image archive").takes(mediaBytes),

		define("POST /mcp", "mcp", operator, mixed, s.mcp.serveSession, "MCP, with a sandbox for each session").
			takes(mediaJSON).gives(ok, "text/event-stream", nil),
		define("DELETE /mcp", "endMCPSession", operator, control, s.mcp.serveSession, "End an MCP session and its sandbox").
			gives(http.StatusNoContent, "", nil),
		define("POST "+box+"/mcp", "sandboxMCP", holder, work, connected(s.mcp.serveSandbox), "MCP on this sandbox").
			takes(mediaJSON).gives(ok, "text/event-stream", nil),

		define("GET /healthz", "health", anyone, control, s.healthy, "Say that the process serves"),
		define("GET /readyz", "readiness", anyone, control, s.ready, "Say whether to send it new requests"),
		define("GET /metrics", "metrics", operator, control, s.meters.serve, "Get Prometheus metrics").gives(ok, mediaText, nil),
		define("GET /openapi.json", "openAPI", anyone, control, s.openAPI(), "Get this document").gives(ok, mediaJSON, nil),
	}
}

func (s *Server) handler() http.Handler {
	mux := http.NewServeMux()
	methods := map[string][]string{}
	for _, r := range s.routes() {
		mux.Handle(r.method+" "+r.path, s.dispatcher(r))
		methods[r.path] = append(methods[r.path], r.method)
	}
	refuse := func(pattern string, serve func(*call) error) {
		mux.Handle(pattern, s.dispatcher(&route{name: "unknown", scope: anyone, load: control, serve: serve}))
	}
	for path, allowed := range methods {
		refuse(path, func(c *call) error {
			c.Header().Set("Allow", strings.Join(allowed, ", "))
			return wrongMethod("%s takes %s", path, strings.Join(allowed, " or "))
		})
	}
	refuse("/", func(*call) error { return notFound("there is no such route; /openapi.json lists them") })
	return mux
}
