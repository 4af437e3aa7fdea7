package engine

import (
	"sync"
	"sync/atomic"
)

// A mutex can be handed over. One that is merely unlocked and locked again seldom is,
// since a running goroutine wins it before a woken one can try.
type mutex struct {
	held       sync.Mutex
	contenders atomic.Int32
	handedOver sync.Cond
}

func (m *mutex) init() { m.handedOver.L = &m.held }

func (m *mutex) TryLock() bool { return m.held.TryLock() }
func (m *mutex) Unlock()       { m.held.Unlock() }

// Lock is too long to be inlined, so a short message's way spells it out.
func (m *mutex) Lock() {
	if !m.TryLock() {
		m.Contend()
	}
}

// Contend waits for a mutex that TryLock has found held.
func (m *mutex) Contend() {
	m.contenders.Add(1)
	m.held.Lock()
	m.contenders.Add(-1)
	m.handedOver.Signal()
}

// Yield lets a goroutine that is waiting for the mutex have it first.
func (m *mutex) Yield() {
	if m.contenders.Load() > 0 {
		m.handedOver.Wait()
	}
}
