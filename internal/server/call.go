//go:build linux

package server

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strconv"
	"time"
)

// A slow peer must not hold a slot: a transfer gets transferGrace, and then has
// to keep up with minRate.
const (
	transferGrace = 30 * time.Second
	minRate       = 64 << 10 // bytes a second
)

func allowance(bytes int64) time.Duration {
	return transferGrace + time.Duration(bytes/minRate)*time.Second
}

// A call is one request, and the writer of its reply.
type call struct {
	http.ResponseWriter
	server  *Server
	route   *route
	request *http.Request
	ctx     context.Context
	control *http.ResponseController
	body    *body

	// afterwards, if set, runs once the reply is out.
	afterwards func()

	// sandbox is the one in the path, if any.
	sandbox *sandbox

	authorized bool
	status     int // zero until the header is written
}

func (s *Server) dispatcher(r *route) http.HandlerFunc {
	return func(w http.ResponseWriter, request *http.Request) {
		began := time.Now()
		c := &call{ResponseWriter: w, server: s, route: r, request: request, ctx: request.Context(), control: http.NewResponseController(w)}
		c.body = &body{call: c, limit: c.bodyLimit(), done: request.ContentLength == 0}
		err := c.serve()
		cut := err != nil && c.status != 0
		if err != nil && !cut {
			c.fail(classify(err))
		}
		c.record(time.Since(began), err)
		if cut { // only a broken connection can tell the client now
			panic(http.ErrAbortHandler)
		}
		_ = c.control.SetWriteDeadline(time.Now().Add(transferGrace))
	}
}

func (c *call) serve() error {
	leave, err := c.authorize()
	if err != nil {
		return err
	}
	defer leave()
	if c.request.ContentLength > c.body.limit {
		return c.body.tooLarge()
	}
	switch c.route.load {
	case work:
		if err := c.server.gate.enter(c.ctx); err != nil {
			return err
		}
		defer c.server.gate.leave()
	case watch:
		var stop func()
		c.ctx, stop = either(c.ctx, c.server.watching)
		defer stop()
	}
	defer func() {
		if c.afterwards != nil {
			c.afterwards()
		}
	}()
	err = c.route.serve(c)
	if errors.Is(err, context.Canceled) && c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	return err
}

// either returns a context that also ends with other.
func either(ctx, other context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

func (c *call) record(took time.Duration, err error) {
	c.server.meters.countRequest(c.route.name, c.status, took)
	level := slog.LevelInfo
	attributes := []slog.Attr{
		slog.String("route", c.route.name), slog.Int("status", c.status), slog.Float64("ms", float64(took.Microseconds())/1000),
	}
	if c.sandbox != nil {
		attributes = append(attributes, slog.String("sandbox", c.sandbox.ID()))
	}
	if err != nil {
		attributes = append(attributes, slog.String("code", classify(err).Code))
	}
	switch {
	case err != nil && c.status == http.StatusInternalServerError:
		level, attributes = slog.LevelError, append(attributes, slog.String("cause", loggable(err)))
	case c.route.scope == anyone:
		level = slog.LevelDebug
	}
	c.server.Log.LogAttrs(c.ctx, level, "request", attributes...)
}

func (c *call) fail(failure *apiError) {
	// A client that is still sending would see a reset in place of the reply.
	if !c.body.done {
		const grace = 2 * time.Second
		_ = c.control.SetReadDeadline(time.Now().Add(grace))
		if c.authorized && c.request.Header.Get("Expect") == "" {
			_, _ = io.Copy(io.Discard, c.request.Body)
		}
	}
	header := c.Header()
	header.Del("Content-Disposition")
	switch failure.status {
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		header.Set("Retry-After", "1")
	case http.StatusUnauthorized:
		header.Set("WWW-Authenticate", "Bearer")
	}
	c.writeJSON(failure.status, errorReply{failure})
}

// writeJSON sends the whole reply at once, so the client waits for no logging or teardown.
func (c *call) writeJSON(status int, value any) {
	var large output
	if carrier, ok := value.(interface{ takeIfLarge() output }); ok {
		large = carrier.takeIfLarge()
	}
	data, err := encodeLine(value)
	if err != nil {
		status = http.StatusInternalServerError
		data, _ = encodeLine(errorReply{internal("encode the reply: %v", err)})
	}
	c.Header().Set("Content-Type", mediaJSON)
	if large.size() == 0 {
		c.Header().Set("Content-Length", strconv.Itoa(len(data)))
	}
	c.WriteHeader(status)
	large.writeWithin(c, data) // a write fails only if the client has gone
	c.Flush()
}

func encodeLine(value any) ([]byte, error) {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return line.Bytes(), err
}

// asDownload marks the reply as bytes that no browser may show as a page.
func (c *call) asDownload() {
	c.Header().Set("Content-Type", mediaBytes)
	c.Header().Set("Content-Disposition", "attachment")
}

func (c *call) WriteHeader(status int) {
	if c.status != 0 {
		return
	}
	c.status = status
	header := c.Header()
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Security-Policy", "sandbox; default-src 'none'")
	header.Set("Cache-Control", "no-store")
	if c.server.draining.Load() {
		header.Set("Connection", "close")
	}
	c.ResponseWriter.WriteHeader(status)
}

func (c *call) Write(p []byte) (int, error) {
	c.WriteHeader(http.StatusOK)
	_ = c.control.SetWriteDeadline(time.Now().Add(allowance(int64(len(p)))))
	return c.ResponseWriter.Write(p)
}

func (c *call) Flush() {
	c.WriteHeader(http.StatusOK)
	_ = c.control.Flush()
}

func (c *call) Unwrap() http.ResponseWriter { return c.ResponseWriter }

func (c *call) bodyLimit() int64 {
	const small = 64 << 10
	switch {
	case c.route.rawBody == mediaBytes:
		return c.server.MaxUpload
	case c.route.load == work || c.route.load == mixed:
		return c.server.MaxBody
	}
	return small
}

// A body is a request's, bounded in size and time. Its errors are apiErrors.
type body struct {
	call        *call
	began       time.Time
	read, limit int64
	done        bool
}

func (b *body) Read(p []byte) (int, error) {
	if b.done {
		return 0, io.EOF
	}
	if b.began.IsZero() {
		b.began = time.Now()
	}
	_ = b.call.control.SetReadDeadline(b.began.Add(allowance(b.read)))
	n, err := b.call.request.Body.Read(p)
	b.read += int64(n)
	switch {
	case b.read > b.limit:
		return 0, b.tooLarge()
	case errors.Is(err, io.EOF):
		b.done = true
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = slowRequest("the body came too slowly: after %s it must keep up with %d KiB a second", transferGrace, minRate>>10)
	case err != nil:
		err = invalid("the body was cut short: %v", err)
	}
	return n, err
}

func (b *body) tooLarge() error {
	return tooLarge("the body is above this route's limit of %d bytes", b.limit)
}
