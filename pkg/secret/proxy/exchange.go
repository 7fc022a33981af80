package proxy

import (
	"crypto/tls"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"strings"

	"github.com/nsbox/nsbox/pkg/secret"
)

// maxSwaps bounds how far one request can grow.
const maxSwaps = 16

// A refusal is an error whose text holds nothing that the host sent.
type refusal string

func (r refusal) Error() string { return string(r) }

// An exchange is one request and its reply.
type exchange struct {
	bindings []secret.Binding
	swaps    int
	mask     mask
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	host := strings.ToLower(r.TLS.ServerName)
	if named := strings.TrimSuffix(strings.TrimSuffix(r.Host, ":443"), "."); !strings.EqualFold(named, host) {
		refuse(w, http.StatusMisdirectedRequest, "the Host header must be "+host+", as in the connection")
		return
	}
	if strings.EqualFold(r.Method, http.MethodTrace) || strings.EqualFold(r.Method, "TRACK") || r.Method == http.MethodConnect {
		refuse(w, http.StatusMethodNotAllowed, "this method could reveal a secret")
		return
	}
	select {
	case p.requests <- struct{}{}:
		defer func() { <-p.requests }()
	default:
		refuse(w, http.StatusServiceUnavailable, "too many requests at once")
		return
	}
	e := &exchange{bindings: p.bindings[host]}
	for _, binding := range e.bindings {
		e.mask.addSpellings(binding.Value)
	}
	r = r.Clone(r.Context())
	if e.swapHeaders(r.Header); e.swaps > maxSwaps {
		refuse(w, http.StatusRequestHeaderFieldsTooLarge, "more than 16 placeholders in one request")
		return
	}
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
	forward := httputil.ReverseProxy{
		Rewrite:        func(request *httputil.ProxyRequest) { address(request, host) },
		ModifyResponse: e.maskReply,
		ErrorHandler:   func(w http.ResponseWriter, _ *http.Request, err error) { e.fail(w, host, err) },
		Transport:      p.upstream,
		FlushInterval:  -1,
		BufferPool:     buffers{},
		ErrorLog:       silence,
	}
	forward.ServeHTTP(maskedWriter{w, &e.mask}, r)
}

func refuse(w http.ResponseWriter, status int, why string) { http.Error(w, "nsbox: "+why, status) }

func (e *exchange) swapHeaders(header http.Header) {
	for name, values := range header {
		for i, value := range values {
			values[i] = e.swap(value)
			if name == "Authorization" {
				values[i] = e.swapBasic(values[i])
			}
		}
	}
}

func (e *exchange) swap(text string) string {
	for _, binding := range e.bindings {
		count := strings.Count(text, binding.Placeholder)
		if e.swaps += count; count > 0 && e.swaps <= maxSwaps {
			text = strings.ReplaceAll(text, binding.Placeholder, string(binding.Value))
		}
	}
	return text
}

// swapBasic looks inside Basic credentials, which is how git sends a token.
func (e *exchange) swapBasic(value string) string {
	scheme, encoded, _ := strings.Cut(value, " ")
	credentials, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
	if err != nil || !strings.EqualFold(scheme, "Basic") {
		return value
	}
	swapped := e.swap(string(credentials))
	if swapped == string(credentials) {
		return value
	}
	encoded = base64.StdEncoding.EncodeToString([]byte(swapped))
	e.mask.add([]byte(encoded))
	return scheme + " " + encoded
}

// address sends the request to host as it came, but for what would hide the
// reply from the mask. The transport asks for gzip itself, and undoes it.
func address(request *httputil.ProxyRequest, host string) {
	in, out := request.In, request.Out
	out.URL.Scheme, out.URL.Host, out.Host, out.URL.RawQuery = "https", host, host, in.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := in.Header[name]; ok {
			out.Header[name] = values
		}
	}
	for _, name := range []string{"Accept-Encoding", "Grpc-Accept-Encoding", "Sec-Websocket-Extensions"} {
		out.Header.Del(name)
	}
	// Inside any other protocol, the Host of further requests would go unchecked.
	if !strings.EqualFold(out.Header.Get("Upgrade"), "websocket") {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
}

func (e *exchange) maskReply(reply *http.Response) error {
	hasBody := reply.ContentLength != 0 && reply.Request.Method != http.MethodHead && reply.StatusCode != http.StatusNotModified
	for _, encoding := range reply.Header.Values("Content-Encoding") {
		if hasBody && encoding != "" && !strings.EqualFold(encoding, "identity") {
			return refusal("the reply has a Content-Encoding that was not asked for, so it cannot be checked for secrets")
		}
	}
	if len(reply.Trailer) > 0 {
		reply.Header.Del("Content-Length") // over HTTP/1.1, only chunks can have a trailer
	}
	e.mask.header(reply.Header)
	body := &maskedBody{ReadCloser: reply.Body, mask: &e.mask, atEnd: func() { e.mask.header(reply.Trailer) }}
	if socket, ok := reply.Body.(io.Writer); ok && reply.StatusCode == http.StatusSwitchingProtocols {
		reply.Body = struct {
			io.ReadCloser
			io.Writer
		}{body, socket}
	} else {
		reply.Body = body
	}
	return nil
}

// fail quotes only errors from before the request was sent. Later ones may hold
// a part of the reply.
func (e *exchange) fail(w http.ResponseWriter, host string, err error) {
	why := "the connection failed"
	if refused, ok := errors.AsType[refusal](err); ok {
		why = refused.Error()
	} else if unverified, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		why = unverified.Error()
	}
	refuse(w, http.StatusBadGateway, host+": "+why)
}

// A maskedWriter also covers informational replies, which skip maskReply.
type maskedWriter struct {
	http.ResponseWriter
	mask *mask
}

func (w maskedWriter) WriteHeader(status int) {
	if status < http.StatusOK {
		w.mask.header(w.Header())
	} else if _, ok := w.Header()["Content-Type"]; !ok {
		w.Header()["Content-Type"] = nil // or the server would guess one
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w maskedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
