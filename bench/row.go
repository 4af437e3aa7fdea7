package bench

import (
	"cmp"

	"github.com/verbline/verbline/conn"
)

// A Row is the outcome for one message size. Its JSON is what verbline --json
// prints: fields may be added, but keep their names and meanings.
type Row struct {
	Benchmark  string `json:"benchmark"`  // Benchmark is the benchmark's name.
	API        API    `json:"api"`        // API is what moved the data.
	Transport  string `json:"transport"`  // Transport is "tcp" if any connection has been on it, and otherwise "rdma", "shm" or "rdma+shm".
	Size       int    `json:"size"`       // Size is the length of a message, in bytes.
	Iterations int    `json:"iterations"` // Iterations is how many iterations were timed.

	// A benchmark of latency sets these, in microseconds. For a collective, each is
	// the average over the ranks.
	Latency       float64 `json:"latency_us,omitempty"` // Latency is the mean.
	MedianLatency float64 `json:"median_us,omitempty"`  // MedianLatency is the median.
	P99Latency    float64 `json:"p99_us,omitempty"`     // P99Latency is the 99th percentile.

	// A benchmark of bandwidth sets these. Bandwidths are in 10^6 bytes a second.
	Bandwidth       float64 `json:"mb_per_s,omitempty"`        // Bandwidth is that of all iterations together.
	MedianBandwidth float64 `json:"median_mb_per_s,omitempty"` // MedianBandwidth is that of the iteration of median duration.
	P99Bandwidth    float64 `json:"p99_mb_per_s,omitempty"`    // P99Bandwidth is that of the iteration of 99th-percentile duration.
	MessageRate     float64 `json:"messages_per_s,omitempty"`  // MessageRate is in messages a second.

	Window      int  `json:"window"`      // Window is the number of messages in an iteration, as in the Plan.
	Connections int  `json:"connections"` // Connections is the number between two ranks, as in the Plan.
	Ranks       int  `json:"ranks"`       // Ranks is the number of ranks, the listener included.
	Checked     bool `json:"checked"`     // Checked is set if the data was checked.

	// These describe this rank's path to the listener, if that is on RDMA.
	Device   string `json:"device,omitempty"`   // Device is the local device's name.
	Port     int    `json:"port,omitempty"`     // Port is the number of the device's port.
	GID      string `json:"gid,omitempty"`      // GID is the local RDMA address.
	Protocol string `json:"protocol,omitempty"` // Protocol is "RoCE v2", "RoCE v1", "iWARP" or "InfiniBand".
	MTU      int    `json:"mtu,omitempty"`      // MTU is the path's MTU, in bytes.

	Fallback string `json:"fallback,omitempty"` // Fallback says why a connection is on TCP.
	Failover bool   `json:"failover"`           // Failover is set if a connection has left RDMA since the previous row.

	Counters // Counters say how the data was carried.

	// Allocations counts the heap allocations of all timed iterations, in the process
	// that made most.
	Allocations int64 `json:"allocations"`

	// Scattered is set if the pieces of each batch were scattered, as in the Plan.
	Scattered bool `json:"scattered,omitempty"`

	// SharedMemoryFallback says why this rank has no shared memory with the listener, if it asked for that.
	SharedMemoryFallback string `json:"shm_fallback,omitempty"`

	// Rails is how many ports this rank's connection to the listener was striped over when the
	// row ended. It is 0 if that was not striped.
	Rails int `json:"rails,omitempty"`
}

// Counters say how the timed iterations were carried, summed over all ranks. They
// mean what they do in [conn.ConnStats], and include the single bytes of barriers
// and acknowledgements.
type Counters struct {
	EagerTransfers        int64 `json:"eager_transfers"`      // EagerTransfers counts the SENDs with payload.
	EagerBytes            int64 `json:"eager_bytes"`          // EagerBytes counts their payload.
	RendezvousTransfers   int64 `json:"rendezvous_transfers"` // RendezvousTransfers counts the WRITEs into staging.
	RendezvousBytes       int64 `json:"rendezvous_bytes"`     // RendezvousBytes counts their payload.
	DirectTransfers       int64 `json:"direct_transfers"`     // DirectTransfers counts the WRITEs from one Buffer into another.
	DirectBytes           int64 `json:"direct_bytes"`         // DirectBytes counts their payload.
	OneSidedTransfers     int64 `json:"one_sided_transfers"`  // OneSidedTransfers counts the device's requests for Put and Get.
	OneSidedBytes         int64 `json:"one_sided_bytes"`      // OneSidedBytes counts their payload.
	TCPTransfers          int64 `json:"tcp_transfers"`        // TCPTransfers counts the writes and frames on TCP.
	TCPBytes              int64 `json:"tcp_bytes"`            // TCPBytes counts their payload.
	BytesCopied           int64 `json:"bytes_copied"`         // BytesCopied counts the bytes of message bodies that a processor copied.
	CreditStalls          int64 `json:"credit_stalls"`        // CreditStalls counts the times that payload waited for a credit.
	SharedMemoryTransfers int64 `json:"shm_transfers"`        // SharedMemoryTransfers counts the frames with payload in shared memory.
	SharedMemoryBytes     int64 `json:"shm_bytes"`            // SharedMemoryBytes counts their payload.
}

func countersOf(s conn.ConnStats) Counters {
	return Counters{
		s.Eager.Transfers, s.Eager.Bytes, s.Rendezvous.Transfers, s.Rendezvous.Bytes,
		s.Direct.Transfers, s.Direct.Bytes, s.OneSided.Transfers, s.OneSided.Bytes,
		s.TCP.Transfers, s.TCP.Bytes, s.BytesCopied, s.CreditStalls, s.SharedMemory.Transfers, s.SharedMemory.Bytes,
	}
}

func (c *Counters) add(other Counters, times int64) {
	c.EagerTransfers += times * other.EagerTransfers
	c.EagerBytes += times * other.EagerBytes
	c.RendezvousTransfers += times * other.RendezvousTransfers
	c.RendezvousBytes += times * other.RendezvousBytes
	c.DirectTransfers += times * other.DirectTransfers
	c.DirectBytes += times * other.DirectBytes
	c.OneSidedTransfers += times * other.OneSidedTransfers
	c.OneSidedBytes += times * other.OneSidedBytes
	c.TCPTransfers += times * other.TCPTransfers
	c.TCPBytes += times * other.TCPBytes
	c.BytesCopied += times * other.BytesCopied
	c.CreditStalls += times * other.CreditStalls
	c.SharedMemoryTransfers += times * other.SharedMemoryTransfers
	c.SharedMemoryBytes += times * other.SharedMemoryBytes
}

func (t *report) add(r report) {
	t.Clocks += r.Clocks
	t.Mean += r.Mean
	t.Median += r.Median
	t.P99 += r.P99
	t.Elapsed = max(t.Elapsed, r.Elapsed)
	t.Counters.add(r.Counters, 1)
	t.Allocations = max(t.Allocations, r.Allocations)
	t.OnTCP += r.OnTCP
	t.OnRDMA += r.OnRDMA
	t.OnShared += r.OnShared
	t.Failovers += r.Failovers
	t.Fallback = cmp.Or(t.Fallback, r.Fallback)
	t.Corrupt = cmp.Or(t.Corrupt, r.Corrupt)
}

func newRow(b *Benchmark, p Plan, path conn.Info, res result) Row {
	total := res.Total
	row := Row{
		Benchmark: p.Benchmark, API: p.API, Transport: "rdma", Size: res.Round.Size, Iterations: res.Round.Iterations,
		Window: p.Window, Connections: p.Connections, Ranks: p.Ranks, Checked: p.Check, Scattered: p.Scattered,
		Fallback: total.Fallback, Failover: res.Failover, Counters: total.Counters, Allocations: total.Allocations,
	}
	switch {
	case total.OnTCP > 0 || res.Failover:
		row.Transport = "tcp"
	case total.OnShared > 0 && total.OnRDMA > 0:
		row.Transport = "rdma+shm"
	case total.OnShared > 0:
		row.Transport = "shm"
	}
	if path.SharedMemoryFallback != nil {
		row.SharedMemoryFallback = path.SharedMemoryFallback.Error()
	}
	if path.RDMA {
		row.Device, row.Port, row.Protocol, row.MTU = path.Device, path.Port, path.Protocol, path.MTU
		if path.GID.IsValid() {
			row.GID = path.GID.String()
		}
		if path.RailInfo != nil && len(path.Rails) > 1 {
			row.Rails = len(path.Rails)
		}
	}
	if path.Fallback != nil {
		row.Fallback = path.Fallback.Error()
	}

	// These are microseconds for one message. A coarse clock can read 0 for an
	// iteration, so each counts as at least 1 ns.
	messages := float64(b.directions) * float64(p.Window) * float64(p.Connections)
	each := func(sum float64) float64 { return max(sum/float64(total.Clocks), 1) / 1e3 / messages }
	mean, median, p99 := each(total.Mean), each(total.Median), each(total.P99)
	if size := float64(row.Size); b.Bandwidth {
		row.Bandwidth, row.MedianBandwidth, row.P99Bandwidth, row.MessageRate = size/mean, size/median, size/p99, 1e6/mean
	} else {
		row.Latency, row.MedianLatency, row.P99Latency = mean, median, p99
	}
	return row
}
