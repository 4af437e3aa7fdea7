package pace

import (
	"sync"
	"sync/atomic"
)

// Keyed has a [Crowd] for each key, for as long as that has a member. The zero value is
// ready to use.
type Keyed[K comparable] struct {
	mu     sync.Mutex
	crowds map[K]*Crowd
}

// A Crowd is the callers that are waiting for a turn with one key, or going ahead.
type Crowd struct {
	Queue
	size atomic.Int64
	gone chan struct{}
}

// Size returns how many members the crowd has now.
func (c *Crowd) Size() int { return int(c.size.Load()) }

// Gone returns a channel that is closed when the last member has left.
func (c *Crowd) Gone() <-chan struct{} { return c.gone }

// Join adds the caller to key's crowd, until it calls [Keyed.Leave].
func (k *Keyed[K]) Join(key K) *Crowd {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.crowds == nil {
		k.crowds = map[K]*Crowd{}
	}
	c := k.crowds[key]
	if c == nil {
		c = &Crowd{gone: make(chan struct{})}
		k.crowds[key] = c
	}
	c.size.Add(1)
	return c
}

// Leave undoes one call of Join.
func (k *Keyed[K]) Leave(key K) {
	k.mu.Lock()
	defer k.mu.Unlock()
	c := k.crowds[key]
	left := c.size.Add(-1)
	if left == 0 {
		close(c.gone)
		delete(k.crowds, key)
	}
}
