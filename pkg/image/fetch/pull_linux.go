package fetch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/nsbox/nsbox/pkg/image"
)

// stallTimeout is how long a registry may stay silent.
const stallTimeout = time.Minute

// Pull stores an image from a registry, with the credentials that Docker or
// Podman has for it. If the same image is stored already, no layer is fetched.
func Pull(ctx context.Context, reference string, options Options) (info image.Info, err error) {
	full, err := image.Normalize(reference)
	if err != nil {
		return info, err
	}
	src, err := openRemote(ctx, full, options)
	if err == nil {
		info, err = add(ctx, full, src, options)
	}
	if err != nil {
		return info, fmt.Errorf("pull %s: %w", reference, err)
	}
	return info, nil
}

func openRemote(ctx context.Context, reference string, options Options) (source, error) {
	var nameOptions []name.Option
	if options.PlainHTTP {
		nameOptions = append(nameOptions, name.Insecure)
	}
	ref, err := name.ParseReference(reference, nameOptions...)
	if err != nil {
		return source{}, err
	}
	puller, err := remote.NewPuller(
		remote.WithAuthFromKeychain(authn.DefaultKeychain),
		remote.WithTransport(transport{remote.DefaultTransport, options.PlainHTTP}),
		remote.WithUserAgent("nsbox"),
	)
	if err != nil {
		return source{}, err
	}
	// The client verifies a manifest that is asked for by its digest.
	top, err := puller.Get(ctx, ref)
	if err != nil {
		return source{}, err
	}
	manifests := func(digest v1.Hash) (io.ReadCloser, error) {
		found, err := puller.Get(ctx, ref.Context().Digest(digest.String()))
		if err != nil {
			return nil, err
		}
		return io.NopCloser(bytes.NewReader(found.Manifest)), nil
	}
	// By digest alone, so that the other URLs which a manifest may list are never dialled.
	content := func(digest v1.Hash) (io.ReadCloser, error) {
		blob, err := puller.Layer(ctx, ref.Context().Digest(digest.String()))
		if err != nil {
			return nil, err
		}
		return blob.Compressed()
	}
	return follow(top.Manifest, manifests, content)
}

// A transport gives up on a silent registry. It also refuses plain HTTP, to
// which the client would fall back, credentials and all, for a private address.
type transport struct {
	inner     http.RoundTripper
	plainHTTP bool
}

var errStalled = errors.New("the registry sent nothing for " + stallTimeout.String())

func (t transport) RoundTrip(request *http.Request) (*http.Response, error) {
	host := request.URL.Hostname()
	address, _ := netip.ParseAddr(host)
	if request.URL.Scheme != "https" && !t.plainHTTP && host != "localhost" && !address.IsLoopback() {
		return nil, errors.New("refusing a registry without TLS; --plain-http allows it")
	}
	ctx, cancel := context.WithCancelCause(request.Context())
	watch := &watchedBody{cancel: cancel, timer: time.AfterFunc(stallTimeout, func() { cancel(errStalled) })}
	response, err := t.inner.RoundTrip(request.WithContext(ctx))
	watch.timer.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	watch.body, response.Body = response.Body, watch
	return response, nil
}

type watchedBody struct {
	body   io.ReadCloser
	timer  *time.Timer
	cancel context.CancelCauseFunc
}

func (w *watchedBody) Read(data []byte) (int, error) {
	w.timer.Reset(stallTimeout)
	defer w.timer.Stop()
	return w.body.Read(data)
}

func (w *watchedBody) Close() error {
	w.cancel(nil)
	return w.body.Close()
}
