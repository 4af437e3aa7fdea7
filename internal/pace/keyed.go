package pace

import "sync"

// Keyed has a [Queue] for each key, for as long as a caller holds it. The zero value is
// ready to use.
type Keyed[K comparable] struct {
	mu     sync.Mutex
	queues map[K]*heldQueue
}

type heldQueue struct {
	Queue
	holders int
}

// Hold returns key's queue. The caller must call [Keyed.Release] when its turn is over.
func (k *Keyed[K]) Hold(key K) *Queue {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.queues == nil {
		k.queues = map[K]*heldQueue{}
	}
	q := k.queues[key]
	if q == nil {
		q = new(heldQueue)
		k.queues[key] = q
	}
	q.holders++
	return &q.Queue
}

// Release undoes one call of Hold.
func (k *Keyed[K]) Release(key K) {
	k.mu.Lock()
	defer k.mu.Unlock()
	q := k.queues[key]
	q.holders--
	if q.holders == 0 {
		delete(k.queues, key)
	}
}
