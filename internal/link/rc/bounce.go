package rc

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/rdma"
)

// The ring holds a few pieces, each long enough to amortise its request.
const (
	maxBounceRing  = 512 << 10
	maxBouncePiece = rdma.ChunkSize
)

// A bounceRing is pinned memory through which a device puts and gets the bytes of
// Go's heap. It is a loan, for as long as it is used.
type bounceRing struct {
	memory       *rdma.Target
	taken, given uint64
	refused      bool // The budget has refused it since the last slow tick.
	idleTicks    int
}

// open reports whether the ring has memory, or can get some.
func (r *bounceRing) open(l *Link) bool {
	if r.memory == nil && !r.refused {
		var err error
		r.memory, err = l.qp.Landing(rdma.FloorSize, maxBounceRing)
		if err != nil {
			l.degraded(card.Staging, err) // The library can do the same.
		}
		r.refused, r.taken, r.given = r.memory == nil, 0, 0
	}
	return r.memory != nil
}

// room returns the most that carry can take.
func (r *bounceRing) room() int {
	if r.taken == r.given {
		r.taken, r.given = 0, 0
	}
	size := len(r.memory.Bytes())
	return min(maxBouncePiece, size-int(r.taken%uint64(size)), size-int(r.taken-r.given))
}

// carry is [lease.carry] for runs that the ring has room for. It returns their bytes in
// the ring, which for a write it has filled.
func (r *bounceRing) carry(c *buffer.Chain, runs []buffer.Run, sends []rdma.Send, id uint64) []byte {
	all, addr, lkey := r.memory.Bytes(), r.memory.Addr(), r.memory.LKey()
	from := int(r.taken % uint64(len(all)))
	at := from
	for i, run := range runs {
		sends[i] = rdma.Send{
			ID: id + uint64(i), Op: rdma.OpRead, Addr: addr + uint64(at), LKey: lkey, Len: uint32(run.Size),
			RemoteAddr: run.Remote.Addr, RKey: run.Remote.Key,
		}
		if !c.Read {
			sends[i].Op = rdma.OpWrite
			copy(all[at:], c.Local[run.Local:][:run.Size])
		}
		at += run.Size
	}
	r.taken += uint64(at - from)
	r.idleTicks = 0
	return all[from:at]
}

// give frees the oldest n bytes that were taken.
func (r *bounceRing) give(n int) { r.given += uint64(n) }

func (r *bounceRing) needsTicks() bool { return r.memory != nil || r.refused }

// review is called every slow tick.
func (r *bounceRing) review(pressed bool) {
	r.refused = false
	r.idleTicks++
	if r.taken == r.given && (r.idleTicks > maxIdleTicks || pressed && r.idleTicks > 1) {
		r.close()
	}
}

func (r *bounceRing) close() {
	if r.memory != nil {
		r.memory.Close()
		r.memory = nil
	}
}
