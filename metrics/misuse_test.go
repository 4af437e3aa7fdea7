package metrics

import (
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/conn"
)

// A panic in a scrape would come long after the mistake, and on another goroutine.
func TestNilAndZeroTransports(t *testing.T) {
	assert.PanicsWithValue(t, "metrics: nil Transport", func() { NewCollector(nil) })
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(NewCollector(new(conn.Transport)))
	assert.Equal(t, scrape(t, registryOf(t, conn.Stats{})), scrape(t, registry))
}
