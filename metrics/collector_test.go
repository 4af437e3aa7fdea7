package metrics

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

func registryOf(t *testing.T, stats conn.Stats) *prometheus.Registry {
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(collector{func() conn.Stats { return stats }}))
	return registry
}

// scrape returns each series by its type, name and labels.
func scrape(t *testing.T, registry *prometheus.Registry) map[string]float64 {
	families, err := registry.Gather()
	require.NoError(t, err)
	series := map[string]float64{}
	for _, family := range families {
		for _, m := range family.Metric {
			key := strings.ToLower(family.GetType().String()) + " " + family.GetName()
			for _, label := range m.Label {
				key += fmt.Sprintf(" %s=%s", label.GetName(), label.GetValue())
			}
			series[key] = m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	return series
}

// Dashboards depend on all that this spells out. Add to it, but change nothing.
func TestNamesAndLabels(t *testing.T) {
	want := map[string]float64{
		"gauge verbline_connections transport=rdma":                 1,
		"gauge verbline_connections transport=tcp":                  2,
		"counter verbline_connections_opened_total transport=rdma":  3,
		"counter verbline_connections_opened_total transport=tcp":   4 + 5,
		"counter verbline_fallbacks_total reason=proxy":             4,
		"counter verbline_fallbacks_total reason=not_yet_invented":  5,
		"counter verbline_failovers_total reason=path":              6,
		"counter verbline_refusals_total reason=plain_peer":         7,
		"counter verbline_sent_transfers_total protocol=eager":      10,
		"counter verbline_sent_bytes_total protocol=eager":          11,
		"counter verbline_sent_transfers_total protocol=rendezvous": 12,
		"counter verbline_sent_bytes_total protocol=rendezvous":     13,
		"counter verbline_sent_transfers_total protocol=tcp":        14,
		"counter verbline_sent_bytes_total protocol=tcp":            15,
		"counter verbline_received_bytes_total":                     16,
		"counter verbline_credit_stalls_total":                      17,
		"gauge verbline_pinned_bytes":                               18,
		"gauge verbline_pinned_budget_bytes":                        19,
		"counter verbline_sent_transfers_total protocol=direct":     20,
		"counter verbline_sent_bytes_total protocol=direct":         21,
		"counter verbline_sent_transfers_total protocol=one_sided":  22,
		"counter verbline_sent_bytes_total protocol=one_sided":      23,
		"counter verbline_message_copied_bytes_total":               24,
		"gauge verbline_held_buffers":                               25,
		"gauge verbline_connections_waiting":                        26,
		"counter verbline_moves_to_rdma_total":                      27,
		"counter verbline_degraded_total feature=windows":           28,
		"counter verbline_degraded_total feature=inline":            0,
		"counter verbline_degraded_total feature=relaxed_ordering":  0,
		"counter verbline_degraded_total feature=staging":           0,
		"counter verbline_degraded_total feature=keys":              0,
		"gauge verbline_device_connections device=mlx5_0":           32,
		"counter verbline_device_sent_bytes_total device=mlx5_0":    33,
		"counter verbline_device_failovers_total device=mlx5_0":     34,
		"gauge verbline_device_connections device=mlx5_1":           0,
		"counter verbline_device_sent_bytes_total device=mlx5_1":    0,
		"counter verbline_device_failovers_total device=mlx5_1":     0,
		"counter verbline_degraded_total feature=window_keys":       0,
		"counter verbline_registrations_total":                      29,
		"counter verbline_refused_registrations_total":              30,
		"gauge verbline_library_windows":                            31,

		"gauge verbline_connections transport=shm":                    50,
		"counter verbline_connections_opened_total transport=shm":     51,
		"counter verbline_sent_transfers_total protocol=shm":          52,
		"counter verbline_sent_bytes_total protocol=shm":              53,
		"counter verbline_shared_memory_fallbacks_total reason=proxy": 54,
		"gauge verbline_shared_memory_bytes":                          55,
		"counter verbline_degraded_total feature=large_rings":         0,
	}
	for reason := range strings.FieldsSeq("disabled no_library no_device port_down no_route memory device path proxy plain_peer incompatible overload lazy") {
		for _, events := range []string{"fallbacks", "failovers", "refusals", "shared_memory_fallbacks"} {
			want["counter verbline_"+events+"_total reason="+reason] += 0
		}
	}
	assert.Equal(t, want, scrape(t, registryOf(t, conn.Stats{
		RDMAConns: 1, TCPConns: 2, RDMAOpened: 3, WaitingConns: 26,
		SharedMemoryConns: 50, SharedMemoryOpened: 51, SharedMemoryFallbacks: map[conn.Reason]int64{conn.ReasonProxy: 54}, SharedMemoryBytes: 55,
		Fallbacks: map[conn.Reason]int64{conn.ReasonProxy: 4, "not_yet_invented": 5},
		Failovers: map[conn.Reason]int64{conn.ReasonPath: 6},
		Refusals:  map[conn.Reason]int64{conn.ReasonPlainPeer: 7},
		Total: conn.ConnStats{
			Eager: conn.Traffic{Transfers: 10, Bytes: 11}, Rendezvous: conn.Traffic{Transfers: 12, Bytes: 13},
			TCP: conn.Traffic{Transfers: 14, Bytes: 15}, BytesReceived: 16, CreditStalls: 17, MovesToRDMA: 27, LibraryWindows: 31,
			Direct: conn.Traffic{Transfers: 20, Bytes: 21}, OneSided: conn.Traffic{Transfers: 22, Bytes: 23}, BytesCopied: 24,
			SharedMemory: conn.Traffic{Transfers: 52, Bytes: 53},
		},
		Devices: map[string]conn.DeviceStats{"mlx5_0": {Conns: 32, BytesSent: 33, Failovers: 34}, "mlx5_1": {}},
		Pinned:  18, Budget: 19, Registrations: 29, RefusedRegistrations: 30, Buffers: 25, Degraded: map[string]int64{"windows": 28},
	})))
}

func TestMetricsFollowConventionAndAreDocumented(t *testing.T) {
	families, err := registryOf(t, conn.Stats{Devices: map[string]conn.DeviceStats{"mlx5_0": {}}}).Gather()
	require.NoError(t, err)
	problems, err := promlint.NewWithMetricFamilies(families).Lint()
	require.NoError(t, err)
	assert.Empty(t, problems)

	page, err := os.ReadFile("../docs/operations.md")
	require.NoError(t, err)
	for _, family := range families {
		row := fmt.Sprintf("| `%s` | %s |", family.GetName(), strings.ToLower(family.GetType().String()))
		assert.True(t, strings.Contains(string(page), row), "no row %s", row)
	}
}

func TestEveryReasonStartsAtZero(t *testing.T) {
	files, err := filepath.Glob("../conn/*.go")
	require.NoError(t, err)
	declared := map[conn.Reason]int64{}
	for _, file := range files {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(`Reason\w+ +Reason = "(\w+)"`).FindAllSubmatch(source, -1) {
			declared[conn.Reason(match[1])] = 0
		}
	}
	assert.Equal(t, declared, noEvents)
}

func TestTransportsShareARegistry(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	register := func(role string) *conn.Transport {
		transport, err := conn.NewTransport(conn.Config{Mode: conn.TCPOnly})
		require.NoError(t, err)
		t.Cleanup(func() { transport.Close() })
		require.NoError(t, prometheus.WrapRegistererWith(prometheus.Labels{"role": role}, registry).Register(NewCollector(transport)))
		return transport
	}
	l, err := register("server").Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	c, err := register("client").DialContext(t.Context(), "tcp", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	_, err = fmt.Fprint(c, "ping")
	require.NoError(t, err)
	accepted, err := l.Accept()
	require.NoError(t, err)
	defer accepted.Close()

	assert.Subset(t, scrape(t, registry), map[string]float64{
		"counter verbline_sent_bytes_total protocol=tcp role=client":     4,
		"counter verbline_sent_bytes_total protocol=tcp role=server":     0,
		"counter verbline_fallbacks_total reason=disabled role=client":   1,
		"counter verbline_fallbacks_total reason=plain_peer role=server": 1,
		"gauge verbline_connections role=server transport=tcp":           1,
	})
}
