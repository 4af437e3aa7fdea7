package conn

import (
	"maps"
	"net"
	"slices"

	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/link/shm"
)

// Traffic counts the payload that was sent by one protocol.
type Traffic struct {
	Transfers int64 // Transfers counts SENDs, RDMA WRITEs, or writes and frames on TCP and shared memory.
	Bytes     int64 // Bytes counts the payload that they carried.
}

func (t *Traffic) add(other Traffic) {
	t.Transfers += other.Transfers
	t.Bytes += other.Bytes
}

// ConnStats are the counters of one end of a connection. Bytes that a failover
// sends again count again, and so does the framing of messages.
type ConnStats struct {
	Eager      Traffic // Eager counts what was sent into the peer's posted receives.
	Rendezvous Traffic // Rendezvous counts what was written into the peer's staging.
	Direct     Traffic // Direct counts messages written from one Buffer into another.
	OneSided   Traffic // OneSided counts the Puts and Gets that the device did.
	TCP        Traffic // TCP counts what was sent over the socket.

	SharedMemory Traffic // SharedMemory counts what was copied into shared memory.

	BytesReceived int64 // BytesReceived counts the payload that has arrived.
	BytesCopied   int64 // BytesCopied counts the bytes of message bodies and one-sided operations that this end copied.
	CreditStalls  int64 // CreditStalls counts the times that payload waited for the peer to post a receive, or to make room in shared memory.
	Failovers     int64 // Failovers counts the moves from RDMA to TCP, or to another rail.
	MovesToRDMA   int64 // MovesToRDMA counts the moves from TCP to RDMA: after a late start, or a failover.

	// LibraryWindows counts this end's windows whose Puts and Gets the library is serving now,
	// though the connection is on RDMA, because their memory could not be pinned.
	LibraryWindows int64
}

func (s *ConnStats) add(other ConnStats) {
	s.Eager.add(other.Eager)
	s.Rendezvous.add(other.Rendezvous)
	s.Direct.add(other.Direct)
	s.OneSided.add(other.OneSided)
	s.BytesCopied += other.BytesCopied
	s.TCP.add(other.TCP)
	s.SharedMemory.add(other.SharedMemory)
	s.BytesReceived += other.BytesReceived
	s.CreditStalls += other.CreditStalls
	s.Failovers += other.Failovers
	s.MovesToRDMA += other.MovesToRDMA
	s.LibraryWindows += other.LibraryWindows
}

// StatsOf returns c's counters, or reports false if c is not from this package.
// It sees through the same wrappers as [InfoOf].
func StatsOf(c net.Conn) (ConnStats, bool) {
	if own, ok := unwrapAs[connection](c); ok {
		return own.stats(), true
	}
	return ConnStats{}, false
}

// Stats are the counters of a [Transport].
type Stats struct {
	// RDMAConns counts the open connections that are on RDMA now. One that has lost its
	// link under RequireRDMA counts neither here nor in TCPConns.
	RDMAConns int

	TCPConns int // TCPConns counts the open connections that are on TCP now.

	// WaitingConns counts those of TCPConns that will move to RDMA when they can. A lazy
	// connection is among them only once it has proved busy.
	WaitingConns int

	// RDMAOpened counts the connections whose handshake ended on RDMA.
	RDMAOpened int64

	// Fallbacks counts, by reason, the connections that fell back to TCP instead.
	Fallbacks map[Reason]int64

	// Failovers counts, by reason, the moves to TCP or another rail in mid-stream.
	Failovers map[Reason]int64

	// Refusals counts, by reason, the dials and clients that were turned away
	// because either end has RequireRDMA.
	Refusals map[Reason]int64

	// Degraded counts, by feature, the times that RDMA carried on without one. For
	// "windows", "inline" and "relaxed_ordering" it counts the links on a device where that
	// has failed. For "staging" and "keys" it counts the refusals of pinned memory, after
	// which the bytes were copied, and for "window_keys" the windows that were refused it.
	// For "large_rings" it counts the times that shared memory had to stay on a small ring.
	Degraded map[string]int64

	// Devices has the counters of each local device, by a name such as "mlx5_0". A device
	// that has an active port which Config.Device allows is there even if it is unused.
	Devices map[string]DeviceStats

	// Total adds up all connections, open and closed.
	Total ConnStats

	// Buffers counts the Buffers that the application holds. If it only grows, a
	// Release has been forgotten.
	Buffers int64

	// Pinned is the number of bytes that are pinned now, out of Budget.
	Pinned int64

	// Budget is the most bytes that may be pinned. Unless MaxPinned is set, what
	// [Transport.Pin] has pinned adds to it. Transports without MaxPinned share one budget,
	// and so report the same Pinned, Budget and registrations.
	Budget int64

	// Registrations counts the times that a device has registered memory. If it grows in
	// a steady state, the buffers in use are more than the budget holds.
	Registrations int64

	// RefusedRegistrations counts the times that the budget, the kernel or a device had no
	// room for one.
	RefusedRegistrations int64

	SharedMemoryConns  int   // SharedMemoryConns counts the open connections that are on shared memory.
	SharedMemoryOpened int64 // SharedMemoryOpened counts the connections whose handshake ended there.

	// SharedMemoryFallbacks counts, by reason, the connections that did without it though
	// [Config.SharedMemory] is set.
	SharedMemoryFallbacks map[Reason]int64

	// SharedMemoryBytes is the size of the rings that the process writes to, in all its Transports.
	SharedMemoryBytes int64
}

// Stats returns the Transport's counters.
func (t *Transport) Stats() Stats {
	if t.isZero() {
		return Stats{}
	}
	t.mu.Lock()
	stats := Stats{
		Failovers: maps.Clone(t.events[failedOver]),
		Refusals:  maps.Clone(t.events[refused]), RDMAOpened: t.rdmaOpened.Load(), Total: t.endedStats, Buffers: t.buffers.Load(),
	}
	devices, conns := maps.Clone(t.endedDevices), slices.Collect(maps.Keys(t.conns))
	t.mu.Unlock()

	for _, port := range t.side.ActivePorts() {
		devices.addConns(port.Device, 0)
	}
	stats.Devices, stats.Degraded = devices, t.degraded.snapshot()
	for _, c := range conns {
		stats.Total.add(c.stats())
		devices.add(devicesOf(c))
		if c.isClosed() {
			continue
		}
		switch info := c.info(); {
		case info.RDMA:
			stats.RDMAConns++
			devices.addConns(info.Device, 1)
		case info.SharedMemory:
			stats.SharedMemoryConns++
		case c.mayUseTCP():
			stats.TCPConns++
			if w, ok := c.(interface{ awaitsRDMA() bool }); ok && w.awaitsRDMA() {
				stats.WaitingConns++
			}
		}
	}
	// Asking a connection can settle its reason, so the fallbacks are counted last.
	t.mu.Lock()
	stats.Fallbacks, stats.SharedMemoryFallbacks = maps.Clone(t.events[fellBack]), maps.Clone(t.events[unshared])
	t.mu.Unlock()
	stats.SharedMemoryOpened, stats.SharedMemoryBytes = t.sharedOpened.Load(), shm.Used()
	if t.cfg.Mode != TCPOnly {
		stats.Pinned, stats.Budget = t.side.Host.Pinned()
		usage := rc.Mapper{Host: t.side.Host}.Usage()
		stats.Registrations, stats.RefusedRegistrations = usage.Registrations, usage.Refusals
	}
	return stats
}

// A ConnSnapshot describes one open connection.
type ConnSnapshot struct {
	LocalAddr  net.Addr  // LocalAddr is the address of this end's socket.
	RemoteAddr net.Addr  // RemoteAddr is the address of the peer's socket.
	Info       Info      // Info says what carries the connection.
	Stats      ConnStats // Stats holds the connection's counters.
}

// Conns lists the Transport's open connections, in no order. A handler that never
// sees its net.Conn, as in gRPC, can find it here by the peer's address.
func (t *Transport) Conns() []ConnSnapshot {
	if t.isZero() {
		return nil
	}
	var states []ConnSnapshot
	for _, c := range t.connections() {
		if !c.isClosed() {
			states = append(states, ConnSnapshot{c.LocalAddr(), c.RemoteAddr(), c.info(), c.stats()})
		}
	}
	return states
}
