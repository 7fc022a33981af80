//go:build linux

package server

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// maxCallsByToken keeps one sandbox's holder from taking all of the server.
const maxCallsByToken = 32

// authorize admits the call and finds its sandbox. leave undoes the admission.
func (c *call) authorize() (leave func(), err error) {
	leave = func() {}
	if c.route.scope == anyone {
		return leave, nil
	}
	if err := c.checkSource(); err != nil {
		return nil, err
	}
	own, err := c.identify()
	if err != nil {
		return nil, err
	}
	c.authorized = true
	id := c.request.PathValue("id")
	switch {
	case own == nil && id != "":
		c.sandbox, err = c.server.sandboxes.find(id)
		return leave, err
	case own == nil:
		return leave, nil
	case c.route.scope == operator:
		return nil, denied("this route needs the operator's token, not a sandbox's")
	case own.ID() != id:
		return nil, denied("the token is another sandbox's")
	}
	c.sandbox = own
	if c.route.load == control {
		return leave, nil
	}
	leave = func() { own.calls.Add(-1) }
	if own.calls.Add(1) > maxCallsByToken {
		leave()
		return nil, busy("this sandbox's token has %d requests open", maxCallsByToken)
	}
	return leave, nil
}

// checkSource refuses what a web page can make a browser send, by a form or by
// pointing its own name at this address.
func (c *call) checkSource() error {
	s := c.server
	for _, origin := range c.request.Header.Values("Origin") {
		if !containsFold(s.Origins, origin) {
			return denied("the origin %.100q is foreign; the operator can allow it with --allow-origin", origin)
		}
	}
	host := strings.TrimSuffix((&url.URL{Host: c.request.Host}).Hostname(), ".")
	if _, err := netip.ParseAddr(host); err == nil || s.TokenOptional || strings.EqualFold(host, "localhost") || containsFold(s.Hosts, host) {
		return nil
	}
	return denied("the host %.100q is foreign; the operator can allow it with --allow-host", host)
}

func containsFold(list []string, text string) bool {
	return slices.ContainsFunc(list, func(item string) bool { return strings.EqualFold(item, text) })
}

// identify returns the sandbox whose token the call has, or nil for the operator.
func (c *call) identify() (*sandbox, error) {
	s := c.server
	header := c.request.Header.Values("Authorization")
	if len(header) == 0 && s.TokenOptional {
		return nil, nil
	}
	scheme, token, _ := strings.Cut(strings.Join(header, ","), " ")
	if token = strings.TrimSpace(token); token == "" || !strings.EqualFold(scheme, "Bearer") {
		return nil, unauthorized("send the header Authorization: Bearer TOKEN")
	}
	if sameSecret(token, s.Token) {
		return nil, nil
	}
	if id, _, ok := strings.Cut(token, "."); ok {
		if own, err := s.sandboxes.find(id); err == nil && sameSecret(token, own.token()) {
			return own, nil
		}
	}
	return nil, unauthorized("the token is wrong, or its sandbox is gone")
}

// sameSecret takes a time that tells nothing of either, not even a length.
func sameSecret(a, b string) bool {
	x, y := sha256.Sum256([]byte(a)), sha256.Sum256([]byte(b))
	return hmac.Equal(x[:], y[:])
}

// token is stored nowhere. Its key is in the sandbox's record, and goes with that.
func (b *sandbox) token() string {
	mac := hmac.New(sha256.New, b.Key())
	mac.Write([]byte("nsbox http token 1\x00" + b.ID()))
	return b.ID() + "." + hex.EncodeToString(mac.Sum(nil))
}
