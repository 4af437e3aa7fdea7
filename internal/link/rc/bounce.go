package rc

import (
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

// take returns room for up to n bytes, or none.
func (r *bounceRing) take(n int) (mem []byte, addr uint64, lkey uint32) {
	if r.taken == r.given {
		r.taken, r.given = 0, 0
	}
	all := r.memory.Bytes()
	at := int(r.taken % uint64(len(all)))
	n = min(n, maxBouncePiece, len(all)-at, len(all)-int(r.taken-r.given))
	r.taken += uint64(n)
	r.idleTicks = 0
	return all[at:][:n], r.memory.Addr() + uint64(at), r.memory.LKey()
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
