package handshake

import (
	"maps"
	"sync"
	"time"
)

const (
	// rememberFor is how long later dials are spared the wait for a known failure.
	rememberFor = 30 * time.Second

	maxRemembered = 4096
)

// Recent remembers refusals for a while. The zero value is ready to use.
type Recent[K comparable] struct {
	mu    sync.Mutex
	known map[K]recentRefusal
}

type recentRefusal struct {
	refusal *Refusal
	until   time.Time
}

// Get returns what is remembered of key, or nil.
func (r *Recent[K]) Get(key K) *Refusal {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m, ok := r.known[key]; ok && time.Now().Before(m.until) {
		return m.refusal
	}
	delete(r.known, key)
	return nil
}

// Put remembers refusal, or forgets key if that is nil.
func (r *Recent[K]) Put(key K, refusal *Refusal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if refusal == nil {
		delete(r.known, key)
		return
	}
	now := time.Now()
	if len(r.known) >= maxRemembered {
		maps.DeleteFunc(r.known, func(_ K, m recentRefusal) bool { return now.After(m.until) })
	}
	if r.known == nil || len(r.known) >= maxRemembered {
		r.known = map[K]recentRefusal{}
	}
	r.known[key] = recentRefusal{refusal, now.Add(rememberFor)}
}
