package rdma

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/verbs"
)

// A Memory is a mapping that is registered on demand, with each device that needs
// it, and for as long as it stays in use. Its registrations are loans.
type Memory struct {
	host     *Host
	bytes    []byte
	readOnly bool
	mapped   bool // Map made the mapping, so Close unmaps it.
	goMemory bool // It belongs to Go's runtime, and must not be pinned.

	// The budget's lock guards these.
	pins    []*Pin
	refused time.Time // A device last refused it then; not every kind of mapping can be pinned.

	registering chan struct{} // While a Pin call registers it, others wait for this to close.
}

// Map returns n bytes of new, zeroed pages.
func (h *Host) Map(n int) (*Memory, error) {
	if h == nil {
		return nil, zeroError(h)
	}
	bytes, err := mapMemory(n)
	if err != nil {
		return nil, fmt.Errorf("rdma: map %s: %w", size.Format(int64(n)), err)
	}
	return &Memory{host: h, bytes: bytes, mapped: true}, nil
}

// Adopt returns a Memory over the caller's own bytes, which must stay mapped until
// it is closed.
//
// Bytes that belong to Go's runtime are not registered: [QueuePair.Pin] and
// [QueuePair.Grant] return [ErrNoLoan]. Only cgo's pointer check can recognise them,
// so under GODEBUG=cgocheck=0 they are registered like any others. That is unsafe:
// with that setting, pass only memory that you have mapped.
func (h *Host) Adopt(bytes []byte, readOnly bool) *Memory {
	notNil(h)
	return &Memory{host: h, bytes: bytes, readOnly: readOnly, goMemory: verbs.IsGoMemory(bytes)}
}

// Bytes returns the memory.
func (m *Memory) Bytes() []byte { return notNil(m).bytes }

// Close ends the registrations, and unmaps memory from [Host.Map]. Every pin must
// have been released, and every target closed.
func (m *Memory) Close() {
	made(m)
	b := &m.host.budget
	b.mu.Lock()
	if len(m.pins) > 0 {
		b.dropPins(func(p *Pin) bool { return p.memory == m })
	}
	mapped := m.mapped
	m.mapped = false // The addresses may soon be somebody else's.
	b.mu.Unlock()
	if mapped {
		unmapMemory(m.bytes)
	}
}

func (m *Memory) pinnableBy(q *QueuePair) bool { return !m.goMemory && m.host == q.dev.host }

func (m *Memory) pinIndex(dev *device) int {
	return slices.IndexFunc(m.pins, func(p *Pin) bool { return p.dev == dev })
}

// A Pin is a Memory's registration with one device. No peer can reach it.
type Pin struct {
	region
	memory *Memory
	users  int
	stale  bool // It has been idle since the last trim.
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
	if !m.pinnableBy(q) {
		return nil, ErrNoLoan
	}
	b := &m.host.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	for m.registering != nil && m.pinIndex(q.dev) < 0 {
		done := m.registering
		b.mu.Unlock()
		<-done
		b.mu.Lock()
	}
	if i := m.pinIndex(q.dev); i >= 0 {
		m.pins[i].users++
		m.pins[i].stale = false
		return m.pins[i], nil
	}
	if time.Since(m.refused) < shrunkFor {
		return nil, ErrNoLoan
	}

	access := verbs.LocalWrite
	if m.readOnly {
		access = 0
	}
	m.registering = make(chan struct{})
	r, err := b.pinInPlace(q.dev, m.bytes, access|relaxed)
	close(m.registering)
	m.registering = nil
	if err != nil {
		if errors.As(err, new(*OpError)) {
			m.refused = time.Now()
		}
		return nil, err
	}
	p := &Pin{region: r, memory: m, users: 1}
	m.pins, b.pins = append(m.pins, p), append(b.pins, p)
	return p, nil
}

// Locate returns the address and key of part, which lies in the pinned memory, for
// a work request.
func (p *Pin) Locate(part []byte) (addr uint64, lkey uint32) {
	return addressOf(part), made(p).raw.LKey()
}

// Release ends one use. The registration stays for a second or two, in case of another.
func (p *Pin) Release() {
	made(p)
	b := &p.memory.host.budget
	b.mu.Lock()
	p.users--
	idle := p.users == 0
	b.mu.Unlock()
	if idle {
		p.dev.noteUnused()
	}
}

// dropPins unpins each idle pin for which retired is true. The caller holds b.mu.
func (b *budget) dropPins(retired func(*Pin) bool) {
	b.pins = slices.DeleteFunc(b.pins, func(p *Pin) bool {
		if p.users > 0 || !retired(p) {
			return false
		}
		p.memory.pins = slices.DeleteFunc(p.memory.pins, func(other *Pin) bool { return other == p })
		b.unpin(p.region)
		return true
	})
}
