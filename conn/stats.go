package conn

import (
	"maps"
	"net"
	"slices"
)

// Traffic counts the payload that was sent by one protocol. A transfer is one
// SEND, one RDMA WRITE, or one write or frame on TCP.
type Traffic struct {
	Transfers int64
	Bytes     int64
}

func (t *Traffic) add(other Traffic) {
	t.Transfers += other.Transfers
	t.Bytes += other.Bytes
}

// ConnStats are the counters of one end of a connection. Bytes that a failover
// sends again count again, and so does the framing of messages.
type ConnStats struct {
	Eager      Traffic
	Rendezvous Traffic
	Direct     Traffic // messages from one registered buffer into another
	OneSided   Traffic // Put and Get by the device
	TCP        Traffic

	BytesReceived int64
	BytesCopied   int64 // of messages' bodies, sent or received, that this end's processor copied
	CreditStalls  int64 // times that payload had to wait for the peer to post a receive
	Failovers     int64
}

func (s *ConnStats) add(other ConnStats) {
	s.Eager.add(other.Eager)
	s.Rendezvous.add(other.Rendezvous)
	s.Direct.add(other.Direct)
	s.OneSided.add(other.OneSided)
	s.BytesCopied += other.BytesCopied
	s.TCP.add(other.TCP)
	s.BytesReceived += other.BytesReceived
	s.CreditStalls += other.CreditStalls
	s.Failovers += other.Failovers
}

// StatsOf returns c's counters, or reports false if c is not from this package.
// It sees through the same wrappers as [InfoOf].
func StatsOf(c net.Conn) (ConnStats, bool) {
	if own, ok := under[connection](c); ok {
		return own.stats(), true
	}
	return ConnStats{}, false
}

// Stats are the counters of a [Transport].
type Stats struct {
	// Connections that are open now.
	RDMAConns int
	TCPConns  int

	// RDMAOpened counts the connections that began on RDMA, as Fallbacks does
	// the others.
	RDMAOpened int64

	// Totals, by reason.
	Fallbacks map[Reason]int64 // connections that began on TCP
	Failovers map[Reason]int64 // moves to TCP in mid-stream
	Refusals  map[Reason]int64 // dials and clients that RequireRDMA, on either end, turned away

	// Total adds up all connections, open and closed.
	Total ConnStats

	// Buffers counts those that the application holds. One that only grows shows a
	// forgotten Release.
	Buffers int64

	// Pinned bytes, and the most there may be. Transports without MaxPinned
	// share both.
	Pinned int64
	Budget int64
}

// Stats returns the Transport's counters.
func (t *Transport) Stats() Stats {
	t.mu.Lock()
	stats := Stats{
		Fallbacks: maps.Clone(t.events[fellBack]), Failovers: maps.Clone(t.events[failedOver]),
		Refusals: maps.Clone(t.events[refused]), RDMAOpened: t.rdmaOpened, Total: t.past, Buffers: t.buffers.Load(),
	}
	conns := slices.Collect(maps.Keys(t.conns))
	t.mu.Unlock()

	for _, c := range conns {
		stats.Total.add(c.stats())
		switch {
		case c.isClosed():
		case c.info().RDMA:
			stats.RDMAConns++
		default:
			stats.TCPConns++
		}
	}
	if t.cfg.Mode != TCPOnly {
		stats.Pinned, stats.Budget = t.side.Host.Pinned()
	}
	return stats
}

// A ConnSnapshot describes one open connection.
type ConnSnapshot struct {
	LocalAddr  net.Addr
	RemoteAddr net.Addr
	Info       Info
	Stats      ConnStats
}

// Conns lists the Transport's open connections, in no order. A handler that never
// sees its net.Conn, as in gRPC, can find it here by the peer's address.
func (t *Transport) Conns() []ConnSnapshot {
	var states []ConnSnapshot
	for _, c := range t.members() {
		if !c.isClosed() {
			states = append(states, ConnSnapshot{c.LocalAddr(), c.RemoteAddr(), c.info(), c.stats()})
		}
	}
	return states
}
