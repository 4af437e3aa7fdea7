package buffer

import (
	"errors"
	"slices"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/fifo"
)

// maxKept bounds the keys that one peer keeps from earlier messages. The budget bounds
// what they pin, but a device has only so many keys.
const maxKept = 4096

// An Opener opens a part, which is not on the heap, to one link's peer.
type Opener func(p Part, g card.Grant) (Target, error)

// Keys are the keys that one link's peer holds.
type Keys struct {
	Open Opener

	// keysMu guards these.
	busy  fifo.List[*Key]
	idle  fifo.List[*Key] // The longest idle comes first.
	kept  int
	ticks int
}

// ForMessage returns a key, in use, to write all of p. A fresh one may need a bind.
func (k *Keys) ForMessage(p Part) (key *Key, fresh bool, err error) {
	if old := k.reuse(p); old != nil {
		return old, false, nil
	}
	p.Claim(nil) // This peer's keys for other sizes would only pile up.
	k.revokeIdle(func(*Key) bool { return k.kept >= maxKept })
	key, err = k.open(p, card.Grant{Write: true, ForMessage: true})
	return key, true, err
}

// reuse returns the key to exactly p that an earlier message left, in use, or nil. No other
// peer has kept one to those bytes, as kept keys never overlap.
func (k *Keys) reuse(p Part) *Key {
	keysMu.Lock()
	defer keysMu.Unlock()
	from, to := bounds(p.Bytes)
	at := p.block.firstKeyAfter(from)
	if at == len(p.block.keys) {
		return nil
	}
	key := p.block.keys[at]
	if key.holder != k || !key.kept || key.from != from || key.to != to {
		return nil
	}
	key.use(p)
	return key
}

// ForWindow returns a fresh key, in use.
func (k *Keys) ForWindow(p Part, g card.Grant) (*Key, error) { return k.open(p, g) }

func (k *Keys) open(p Part, g card.Grant) (*Key, error) {
	if p.block.mapping == nil {
		return nil, card.ErrGoMemory
	}
	target, err := k.Open(p, g)
	if mayLackRoom(err) && k.makeRoom(len(p.Bytes)) {
		target, err = k.Open(p, g)
	}
	if err != nil {
		return nil, err
	}

	key := &Key{Target: target, holder: k, block: p.block, grant: g}
	key.from, key.to = bounds(p.Bytes)
	key.node.Value = key
	keysMu.Lock()
	defer keysMu.Unlock()
	key.use(p)
	if b := p.block; g.ForMessage {
		at := b.firstKeyAfter(key.from)
		key.kept = at == len(b.keys) || b.keys[at].from >= key.to
		if key.kept {
			b.keys = slices.Insert(b.keys, at, key)
			b.keyed.Store(true)
			k.kept++
		}
	}
	return key, nil
}

// mayLackRoom reports whether a key that was refused with err might be had in place of others.
func mayLackRoom(err error) bool {
	return err != nil && !errors.Is(err, card.ErrNotYet) && !errors.Is(err, card.ErrNeverFits) && !card.IsLasting(err)
}

// makeRoom kills the oldest idle keys, to n bytes in all, and reports whether there was any.
func (k *Keys) makeRoom(n int) bool {
	freed := 0
	k.revokeIdle(func(key *Key) bool {
		enough := freed >= n
		freed += int(key.to - key.from)
		return !enough
	})
	return freed > 0
}

// revokeIdle kills the oldest idle keys, for as long as doomed accepts them.
func (k *Keys) revokeIdle(doomed func(*Key) bool) {
	keysMu.Lock()
	defer keysMu.Unlock()
	for n := k.idle.Front(); n != nil && doomed(n.Value); n = k.idle.Front() {
		n.Value.revoke()
	}
}

// RevokeAll kills every key, as must be done before the queue pair is closed.
func (k *Keys) RevokeAll() {
	keysMu.Lock()
	defer keysMu.Unlock()
	for k.busy.Front() != nil || k.idle.Front() != nil {
		n := k.busy.Front()
		if n == nil {
			n = k.idle.Front()
		}
		n.Value.revoke()
	}
}

// Tick kills the keys that have been idle through more than the given number of ticks.
func (k *Keys) Tick(maxIdle int) {
	keysMu.Lock()
	k.ticks++
	keysMu.Unlock()
	k.revokeIdle(func(key *Key) bool { return k.ticks-key.lastUsed > maxIdle })
}

// NeedsTicks reports whether Tick may have anything to do, now or later.
func (k *Keys) NeedsTicks() bool {
	keysMu.Lock()
	defer keysMu.Unlock()
	return k.kept > 0
}
