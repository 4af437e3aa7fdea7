package rdma

import (
	"fmt"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/verbs"
)

// A Memory is a mapping that is registered on demand, with each device that needs
// it, and for as long as it stays in use. Its registrations are loans.
type Memory struct {
	host     *Host
	bytes    []byte
	readOnly bool
	goMemory bool // It belongs to Go's runtime, and must not be pinned.

	// The budget's lock guards these.
	block pages.Block // Map has set it, and Close frees it.
	pins  map[pinKey]*Pin
	kept  bool // It stays registered until it is closed.

	// Not every kind of mapping can be pinned, so this says when each device last refused it.
	refused map[*device]time.Time
}

// Map returns n bytes of new, zeroed pages.
func (h *Host) Map(n int) (*Memory, error) {
	if h == nil {
		return nil, zeroError(h)
	}
	block, err := pages.Alloc(n)
	if err != nil {
		return nil, fmt.Errorf("rdma: map %s: %w", size.Format(int64(n)), err)
	}
	return &Memory{host: h, bytes: block.Bytes, block: block}, nil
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
	block := m.block
	m.block, m.kept = pages.Block{}, false // The addresses may soon be somebody else's.
	b.dropPins(m.idlePins(func(*Pin) bool { return true })...)
	b.mu.Unlock()
	if block.Bytes != nil {
		block.Free()
	}
}

// idlePins returns the registrations that nobody uses, and that match accepts.
func (m *Memory) idlePins(match func(*Pin) bool) (idle []*Pin) {
	for _, p := range m.pins {
		if p.users == 0 && match(p) {
			idle = append(idle, p)
		}
	}
	return idle
}

// noteRefusal keeps dev from being asked for m again for a while.
func (m *Memory) noteRefusal(dev *device) {
	if m.refused == nil {
		m.refused = map[*device]time.Time{}
	}
	m.refused[dev] = time.Now()
}

// checkPinnable returns why no device of h can ever be given m, or nil.
func (m *Memory) checkPinnable(h *Host) error {
	switch {
	case m.goMemory:
		return card.ErrGoMemory
	case m.host != h:
		return card.ErrOtherBudget
	}
	return nil
}

func (m *Memory) account() account {
	if m.kept {
		return kept
	}
	return callerLoans
}

// access returns the rights of a registration that gives a peer none by itself. The
// kernel needs write access to any pages that a memory window may be bound over.
func (m *Memory) access(dev *device) verbs.Access {
	switch {
	case m.readOnly:
		return 0
	case dev.hasWindows():
		return verbs.LocalWrite | verbs.WindowBind
	}
	return verbs.LocalWrite
}
