package rdma

import (
	"math/bits"
	"time"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// pinsIdleFor is how long a registration outlasts its last use, unless memory is short.
	// On a card each is a command to the firmware, and a large one takes seconds.
	pinsIdleFor = time.Minute

	// The pieces of a registration overlap by the longest request that a link makes, so
	// that none lies across two.
	pieceOverlap = 1 << 20

	remoteRights = verbs.RemoteRead | verbs.RemoteWrite
)

// A pinKey names one of a Memory's registrations.
type pinKey struct {
	dev    *device
	addr   uint64
	size   int
	access verbs.Access // It has only the remote rights, and relaxed.
}

func keyFor(dev *device, mem []byte, access verbs.Access) pinKey {
	return pinKey{dev, addressOf(mem), len(mem), access}
}

// A Pin is a Memory's registration with one device. No peer can reach it.
type Pin struct {
	pinKey
	memory *Memory
	mem    []byte

	// A device that cannot register so much at once has a piece for every 1<<pieceBits bytes.
	pieces    []piece
	pieceBits int

	// The budget's lock guards these.
	account     account
	users       int
	registering chan struct{} // It is closed, and set to nil, once the device has answered.
	idle        fifo.Node[*Pin]
	idleSince   int // This was the budget's count of trims.
}

type piece struct {
	mem  []byte
	raw  verbs.Region
	lkey uint32
}

// newPin returns a pin with one user, which is yet to be registered.
func newPin(m *Memory, dev *device, mem []byte, access verbs.Access, on account) *Pin {
	p := &Pin{pinKey: keyFor(dev, mem, access), memory: m, mem: mem, account: on, users: 1, pieceBits: bits.UintSize - 2}
	p.idle.Value = p
	if int64(len(mem)) > dev.attr.MaxRegion {
		p.pieceBits = dev.pieceBits()
	}
	for step := 1 << p.pieceBits; ; mem = mem[step:] {
		p.pieces = append(p.pieces, piece{mem: mem[:min(len(mem), step+pieceOverlap)]})
		if len(mem) <= step {
			return p
		}
	}
}

// pieceBits is the logarithm of the distance between the pieces of a long registration.
func (d *device) pieceBits() int {
	return min(bits.Len64(uint64(max(d.attr.MaxRegion-pieceOverlap, pieceOverlap))), bits.UintSize-1) - 1
}

// cost returns what the kernel counts for the pin.
func (p *Pin) cost() (n int64) {
	for _, piece := range p.pieces {
		n += pagesOf(piece.mem)
	}
	return n
}

// register is called without the budget's lock.
func (p *Pin) register() error {
	access := p.access | p.memory.access(p.dev)
	switch {
	case p.access&verbs.RemoteWrite != 0:
		access = p.access | verbs.LocalWrite
	case p.access&verbs.RemoteRead != 0:
		access = p.access
	}
	for i := range p.pieces {
		raw, err := p.dev.register(p.pieces[i].mem, access)
		if err != nil {
			p.deregister()
			return err
		}
		p.pieces[i].raw, p.pieces[i].lkey = raw, raw.LKey()
	}
	p.dev.retain()
	return nil
}

func (p *Pin) deregister() {
	for _, piece := range p.pieces {
		if piece.raw != nil {
			_ = piece.raw.Close() // It fails only on a removed device.
		}
	}
}

func (p *Pin) pieceAt(addr uint64) *piece { return &p.pieces[(addr-p.addr)>>(p.pieceBits&63)] }

// covers reports whether one piece has all of part.
func (p *Pin) covers(part []byte) bool {
	addr := addressOf(part)
	if addr-p.addr >= uint64(p.size) {
		return false
	}
	piece := p.pieceAt(addr).mem
	return addr+uint64(len(part)) <= addressOf(piece)+uint64(len(piece))
}

// Pin registers m with q's device, or shares the registration that it has. If m
// cannot be registered, the error matches [ErrNoLoan].
func (q *QueuePair) Pin(m *Memory) (*Pin, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	if m.isZero() {
		return nil, zeroError(m)
	}
	p, err := q.dev.pin(m, need{relaxed: true})
	return p, asNoLoan(err)
}

// Locate returns the address and key of part, which lies in the pinned memory, for
// a work request. If the memory is more than the device can register at once, the
// key is good for 1 MiB from there.
func (p *Pin) Locate(part []byte) (addr uint64, lkey uint32) {
	addr = addressOf(part)
	if len(made(p).pieces) == 1 {
		return addr, p.pieces[0].lkey
	}
	return addr, p.pieceAt(addr).lkey
}

// Release ends one use. The registration stays for a minute in case of another, unless
// memory is short.
func (p *Pin) Release() {
	b := &made(p).memory.host.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.release(p)
}

// isKept reports whether p is the one registration that kept memory always has.
func (p *Pin) isKept() bool { return p.memory.kept && p.access == 0 && p.size == len(p.memory.bytes) }

// use adds a user to a pin that has been registered.
func (b *budget) use(p *Pin) *Pin {
	if p.users == 0 {
		b.endIdling(p)
	}
	p.users++
	return p
}

// release ends one use. It may let go of b.mu.
func (b *budget) release(p *Pin) {
	p.users--
	if p.users > 0 {
		return
	}
	b.beginIdling(p)
	if p.access&remoteRights != 0 {
		b.dropPins(p) // Its key is what peers hold.
	} else if !p.isKept() || p.dev.gone.Load() {
		p.dev.noteUnused()
	}
}

func (b *budget) beginIdling(p *Pin) {
	if p.isKept() {
		b.keptPins.Push(&p.idle)
	} else {
		b.idlePins.Push(&p.idle)
	}
	p.idleSince = b.trims
	switch p.account {
	case callerLoans:
		b.evictable += p.cost()
	case furtherRails:
		b.idleFurther += p.cost()
	}
}

func (b *budget) endIdling(p *Pin) {
	p.idle.Remove()
	switch p.account {
	case callerLoans:
		b.evictable -= p.cost()
	case furtherRails:
		b.idleFurther -= p.cost()
	}
}

func (p *Pin) forget() {
	if p.memory.pins[p.pinKey] == p {
		delete(p.memory.pins, p.pinKey)
	}
}

// dropPins deregisters idle pins. The caller holds b.mu, which is let go meanwhile.
func (b *budget) dropPins(pins ...*Pin) {
	if len(pins) == 0 {
		return
	}
	for _, p := range pins {
		b.endIdling(p)
		p.forget()
	}
	b.unlocked(&b.unpinning, func() {
		for _, p := range pins {
			p.deregister()
		}
	})
	for _, p := range pins {
		b.book(-p.cost(), p.account)
		p.dev.release()
	}
	b.unpinned.Broadcast()
}
