package buffer

import (
	"slices"
	"sync"
	"unsafe"
)

// maxKept bounds the keys that one peer keeps from earlier messages. A receiver
// that fills ever new memory would otherwise keep all of it pinned.
const maxKept = 32

// keysMu guards every key and the lists that it is on, as a block's last user and
// a link's end may both come to revoke it. It is taken after a Pool's lock.
var keysMu sync.Mutex

// A Remote is a place in the peer's memory, as its device names it.
type Remote struct {
	Addr uint64
	Key  uint32
}

// Plus returns the place that lies offset bytes further on.
func (r Remote) Plus(offset int) Remote { return Remote{r.Addr + uint64(offset), r.Key} }

// A Target is some bytes that a device has opened to one peer.
type Target interface {
	Addr() uint64
	Key() uint32
	Close()
}

// An Opener opens bytes of a mapping to one link's peer, with the given rights.
type Opener func(m Mapping, bytes []byte, read, write bool) (Target, error)

// Keys are the keys that one link's peer holds.
type Keys struct {
	Open Opener

	// OpenForMessage, if set, takes Open's place for a message's key. The peer writes
	// each byte once and then says so, so the order of its writes does not matter.
	OpenForMessage Opener

	Refused func(error) // If set, it hears why a key could not be opened.

	held []*Key
}

// A Key lets a peer reach a part. While it is in use it keeps the block alive.
// One for a message outlasts its use, so that the next needs no registration,
// until the memory serves anybody else.
type Key struct {
	Target   Target
	holder   *Keys // It is nil once the key has been revoked.
	part     Part
	uses     int
	age      int // This counts the calls of Age since its last use.
	reusable bool
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func overlap(a, b []byte) bool {
	return address(a) < address(b)+uintptr(len(b)) && address(b) < address(a)+uintptr(len(a))
}

// ForMessage returns a key, in use, to write all of p. A fresh one may need a
// bind. It returns nil if p cannot be pinned.
func (k *Keys) ForMessage(p Part) (key *Key, fresh bool) {
	p.Claim(k)
	if old := k.reuse(p); old != nil {
		return old, false
	}
	p.block.revokeIdle(p.Bytes, nil) // This peer's keys for other sizes would only pile up.
	kept := 0
	revokeEach(&k.held, func(key *Key) bool {
		if key.uses == 0 {
			kept++
		}
		return key.uses == 0 && kept >= maxKept
	})
	return k.open(p, false, true, true), true
}

// reuse returns the key to exactly p that an earlier message left, in use, or nil.
func (k *Keys) reuse(p Part) *Key {
	keysMu.Lock()
	defer keysMu.Unlock()
	for _, key := range p.block.keys {
		if key.holder == k && key.reusable && address(key.part.Bytes) == address(p.Bytes) && len(key.part.Bytes) == len(p.Bytes) {
			key.use()
			return key
		}
	}
	return nil
}

// ForWindow returns a fresh key, in use, with the given rights, or nil if p
// cannot be pinned.
func (k *Keys) ForWindow(p Part, read, write bool) *Key { return k.open(p, read, write, false) }

func (k *Keys) open(p Part, read, write, reusable bool) *Key {
	if p.block.mapping == nil {
		return nil
	}
	open := k.Open
	if reusable && k.OpenForMessage != nil {
		open = k.OpenForMessage
	}
	target, err := open(p.block.mapping, p.Bytes, read, write)
	if err != nil && k.Reusable() {
		k.Age(0)
		target, err = open(p.block.mapping, p.Bytes, read, write)
	}
	if err != nil {
		if k.Refused != nil {
			k.Refused(err)
		}
		return nil // Copying does the same, whatever the cause.
	}
	key := &Key{Target: target, holder: k, part: p, reusable: reusable}
	keysMu.Lock()
	defer keysMu.Unlock()
	key.use()
	k.held, p.block.keys = append(k.held, key), append(p.block.keys, key)
	p.block.keyed.Store(true)
	return key
}

// Remote returns what the peer is told of the key.
func (key *Key) Remote() Remote { return Remote{key.Target.Addr(), key.Target.Key()} }

func (key *Key) use() {
	key.uses, key.age = key.uses+1, 0
	key.part.Retain()
}

// Use adds a use, for a caller that has one already.
func (key *Key) Use() {
	keysMu.Lock()
	defer keysMu.Unlock()
	key.use()
}

// Done ends one use. A window's key dies with the last.
func (key *Key) Done() {
	keysMu.Lock()
	key.uses--
	if key.uses == 0 && !key.reusable {
		key.revoke()
	}
	keysMu.Unlock()
	key.part.Release()
}

// Revoke kills the key at once, even if it is in use.
func (key *Key) Revoke() {
	keysMu.Lock()
	defer keysMu.Unlock()
	key.revoke()
}

func (key *Key) revoke() {
	if key.holder == nil {
		return
	}
	key.Target.Close()
	same := func(other *Key) bool { return other == key }
	b := key.part.block
	key.holder.held, b.keys = slices.DeleteFunc(key.holder.held, same), slices.DeleteFunc(b.keys, same)
	b.keyed.Store(len(b.keys) > 0)
	key.holder = nil
}

// revokeEach revokes the keys on list that doomed accepts. It sees the newest first.
func revokeEach(list *[]*Key, doomed func(*Key) bool) {
	keysMu.Lock()
	defer keysMu.Unlock()
	for i := len(*list) - 1; i >= 0; i-- {
		if key := (*list)[i]; doomed(key) {
			key.revoke()
		}
	}
}

// RevokeAll kills every key, as must be done before the queue pair is closed.
func (k *Keys) RevokeAll() { revokeEach(&k.held, func(*Key) bool { return true }) }

// Age kills the keys that are kept only in case of another message, and have been
// through more than the given number of calls without one.
func (k *Keys) Age(calls int) {
	revokeEach(&k.held, func(key *Key) bool {
		key.age++
		return key.uses == 0 && key.age > calls
	})
}

// Reusable reports whether Age may have anything to do, now or later.
func (k *Keys) Reusable() bool {
	keysMu.Lock()
	defer keysMu.Unlock()
	return slices.ContainsFunc(k.held, func(key *Key) bool { return key.reusable })
}

// Claim is called before p serves the peer that holds keys, which may be nil. It
// kills the keys that other peers have kept from earlier messages.
func (p Part) Claim(keys *Keys) { p.block.revokeIdle(p.Bytes, keys) }

func (b *block) revokeIdle(within []byte, except *Keys) {
	if b.keyed.Load() {
		revokeEach(&b.keys, func(key *Key) bool { return key.uses == 0 && key.holder != except && overlap(key.part.Bytes, within) })
	}
}

func (b *block) openTo(keys *Keys) bool {
	keysMu.Lock()
	defer keysMu.Unlock()
	return slices.ContainsFunc(b.keys, func(key *Key) bool { return key.holder == keys })
}
