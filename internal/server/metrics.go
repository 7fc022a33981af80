//go:build linux

package server

import (
	"strconv"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// meters are the Prometheus metrics. No label comes from a request.
type meters struct {
	set     *metrics.Set
	buckets []float64
}

func newMeters(s *Server) *meters {
	metrics.ExposeMetadata(true)
	m := &meters{metrics.NewSet(), []float64{.001, .0025, .01, .025, .1, .25, 1, 2.5, 10, 30, 120}}
	for name, read := range map[string]func() int{
		"nsbox_requests_active": func() int { return len(s.gate.slots) },
		"nsbox_requests_queued": func() int { return int(s.gate.waiting.Load()) },
		"nsbox_sandboxes":       s.sandboxes.count,
		"nsbox_pool_ready":      func() int { return s.pools.stats().Ready },
		"nsbox_pool_active":     func() int { return s.pools.stats().Active },
	} {
		m.set.NewGauge(name, func() float64 { return float64(read()) })
	}
	return m
}

func (m *meters) countRequest(route string, status int, took time.Duration) {
	m.set.GetOrCreateCounter(`nsbox_requests_total{route="` + route + `",status="` + strconv.Itoa(status) + `"}`).Inc()
	m.set.GetOrCreatePrometheusHistogramExt(`nsbox_request_seconds{route="`+route+`"}`, m.buckets).Update(took.Seconds())
}

func (m *meters) countCommand(reason nsbox.Reason) {
	m.set.GetOrCreateCounter(`nsbox_commands_total{reason="` + string(reason) + `"}`).Inc()
}

func (m *meters) serve(c *call, _ none) (written, error) {
	c.Header().Set("Content-Type", mediaText+"; version=0.0.4; charset=utf-8")
	stats := c.server.pools.stats()
	m.set.WritePrometheus(c)
	metrics.WriteCounterUint64(c, "nsbox_pool_hits_total", uint64(stats.Hits))
	metrics.WriteCounterUint64(c, "nsbox_pool_misses_total", uint64(stats.Misses))
	metrics.WriteProcessMetrics(c)
	metrics.WriteFDMetrics(c)
	return written{}, nil
}
