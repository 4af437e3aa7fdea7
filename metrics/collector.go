// Package metrics shows the counters of a [conn.Transport] to Prometheus.
//
//	prometheus.MustRegister(metrics.NewCollector(conn.Default()))
//
// It is a module of its own, so that importers of verbline do not inherit
// Prometheus. The names and labels, which docs/operations.md lists, will not
// change; later versions may add metrics, and values of a label.
package metrics

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/card"
)

// NewCollector returns a collector that calls t's Stats once for each scrape.
// It panics if t is nil.
//
// To register several Transports, give each a label of your own with
// [prometheus.WrapRegistererWith].
func NewCollector(t *conn.Transport) prometheus.Collector {
	if t == nil {
		panic("metrics: nil Transport")
	}
	return collector{t.Stats}
}

type collector struct{ stats func() conn.Stats }

func (c collector) Describe(ch chan<- *prometheus.Desc) {
	for _, m := range all {
		ch <- m.desc
	}
}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	stats := c.stats()
	for _, m := range all {
		m.read(&stats, func(value int64, labels ...string) {
			ch <- prometheus.MustNewConstMetric(m.desc, m.kind, float64(value), labels...)
		})
	}
}

type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
	read func(*conn.Stats, sample)
}

// A sample reports one series of a metric.
type sample func(value int64, labels ...string)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, labels, nil)
}

var all = []metric{
	{describe("verbline_connections", "Connections that are open, by what carries them now.", "transport"),
		prometheus.GaugeValue, func(s *conn.Stats, put sample) {
			put(int64(s.RDMAConns), "rdma")
			put(int64(s.TCPConns), "tcp")
			put(int64(s.SharedMemoryConns), "shm")
		}},
	{describe("verbline_connections_waiting", "Connections on TCP that will move to RDMA when they can."),
		prometheus.GaugeValue, func(s *conn.Stats, put sample) { put(int64(s.WaitingConns)) }},
	{describe("verbline_connections_opened_total", "Connections that were opened, by what carried them at first.", "transport"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) {
			var onTCP int64
			for _, n := range s.Fallbacks {
				onTCP += n
			}
			put(s.RDMAOpened, "rdma")
			put(onTCP, "tcp")
			put(s.SharedMemoryOpened, "shm")
		}},
	{describe("verbline_fallbacks_total", "Connections that fell back to TCP.", "reason"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { byReason(s.Fallbacks, put) }},
	{describe("verbline_failovers_total", "Moves from RDMA to TCP or another rail in mid-stream.", "reason"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { byReason(s.Failovers, put) }},
	{describe("verbline_moves_to_rdma_total", "Moves from TCP to RDMA, after a late start or a failover."),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { put(s.Total.MovesToRDMA) }},
	{describe("verbline_refusals_total", "Dials and clients that were turned away because one end requires RDMA.", "reason"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { byReason(s.Refusals, put) }},
	{describe("verbline_degraded_total", "Times that RDMA carried on without a feature.", "feature"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) {
			for _, feature := range card.Features() {
				put(s.Degraded[string(feature)], string(feature))
			}
		}},
	{describe("verbline_sent_bytes_total", "Payload that was sent.", "protocol"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) {
			for protocol, traffic := range byProtocol(s) {
				put(traffic.Bytes, protocol)
			}
		}},
	{describe("verbline_sent_transfers_total", "RDMA requests and TCP writes that carried payload.", "protocol"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) {
			for protocol, traffic := range byProtocol(s) {
				put(traffic.Transfers, protocol)
			}
		}},
	{describe("verbline_device_connections", "Connections whose frames a device carries now.", "device"),
		prometheus.GaugeValue, byDevice(func(d conn.DeviceStats) int64 { return int64(d.Conns) })},
	{describe("verbline_device_sent_bytes_total", "Payload that a device has sent.", "device"),
		prometheus.CounterValue, byDevice(func(d conn.DeviceStats) int64 { return d.BytesSent })},
	{describe("verbline_device_failovers_total", "Times that a connection has left a device after a failure.", "device"),
		prometheus.CounterValue, byDevice(func(d conn.DeviceStats) int64 { return d.Failovers })},
	{describe("verbline_received_bytes_total", "Payload that was received."),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { put(s.Total.BytesReceived) }},
	{describe("verbline_message_copied_bytes_total", "Bytes of messages' bodies, sent or received, that the processor copied."),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { put(s.Total.BytesCopied) }},
	{describe("verbline_credit_stalls_total", "Times that payload waited for the peer to post a receive, or to make room in shared memory."),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { put(s.Total.CreditStalls) }},
	{describe("verbline_held_buffers", "Buffers that the application has yet to release."),
		prometheus.GaugeValue, func(s *conn.Stats, put sample) { put(s.Buffers) }},
	{describe("verbline_pinned_bytes", "Memory that is pinned."),
		prometheus.GaugeValue, func(s *conn.Stats, put sample) { put(s.Pinned) }},
	{describe("verbline_pinned_budget_bytes", "The most memory that may be pinned."),
		prometheus.GaugeValue, func(s *conn.Stats, put sample) { put(s.Budget) }},
	{describe("verbline_registrations_total", "Times that a device registered memory."),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { put(s.Registrations) }},
	{describe("verbline_refused_registrations_total", "Times that there was no room to register memory."),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { put(s.RefusedRegistrations) }},
	{describe("verbline_library_windows", "Windows on RDMA that the library serves, as their memory could not be pinned."),
		prometheus.GaugeValue, func(s *conn.Stats, put sample) { put(s.Total.LibraryWindows) }},
	{describe("verbline_shared_memory_fallbacks_total", "Connections that did without shared memory, though it is switched on.", "reason"),
		prometheus.CounterValue, func(s *conn.Stats, put sample) { byReason(s.SharedMemoryFallbacks, put) }},
	{describe("verbline_shared_memory_bytes", "The size of the rings that the process writes to."),
		prometheus.GaugeValue, func(s *conn.Stats, put sample) { put(s.SharedMemoryBytes) }},
}

func byDevice(value func(conn.DeviceStats) int64) func(*conn.Stats, sample) {
	return func(s *conn.Stats, put sample) {
		for name, device := range s.Devices {
			put(value(device), name)
		}
	}
}

func byProtocol(s *conn.Stats) map[string]conn.Traffic {
	return map[string]conn.Traffic{
		"eager": s.Total.Eager, "rendezvous": s.Total.Rendezvous, "direct": s.Total.Direct,
		"one_sided": s.Total.OneSided, "tcp": s.Total.TCP, "shm": s.Total.SharedMemory,
	}
}

// noEvents starts every series at zero. Prometheus's rate and increase miss the event
// with which a series first appears, and so would hide the first failover.
var noEvents = map[conn.Reason]int64{
	conn.ReasonDisabled: 0, conn.ReasonNoLibrary: 0, conn.ReasonNoDevice: 0, conn.ReasonPortDown: 0,
	conn.ReasonNoRoute: 0, conn.ReasonMemory: 0, conn.ReasonDevice: 0, conn.ReasonPath: 0,
	conn.ReasonProxy: 0, conn.ReasonPlainPeer: 0, conn.ReasonIncompatible: 0, conn.ReasonOverload: 0,
	conn.ReasonLazy: 0,
}

func byReason(events map[conn.Reason]int64, put sample) {
	counts := maps.Clone(noEvents)
	maps.Copy(counts, events)
	for reason, n := range counts {
		put(n, string(reason))
	}
}
