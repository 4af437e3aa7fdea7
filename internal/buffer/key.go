package buffer

import (
	"cmp"
	"slices"
	"sync"
	"unsafe"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/fifo"
)

// keysMu guards every key and the lists that it is on, as a block's last user and a link's
// end may both come to revoke it. It is taken after a Pool's lock, and is never held while
// a device works.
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

// A Key lets a peer reach a part. While it is in use it keeps the block alive.
// One for a message is kept after its use, so that the next needs no new one,
// until the memory serves anybody else.
type Key struct {
	Target   Target
	holder   *Keys
	from, to uintptr // These are the addresses of its part.
	block    *block

	part     Part // It is that of the uses under way.
	uses     int
	kept     bool // It outlasts its uses.
	lastUsed int  // This was the holder's count of ticks.
	node     fifo.Node[*Key]

	grant    card.Grant
	aliases  []*Key // These open the same on other links to the peer.
	original *Key   // An alias has a use of this until its own first use ends.

	revoked chan struct{} // It is made when revoking begins, and closed when the device is done.
}

func bounds(b []byte) (from, to uintptr) {
	from = uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	return from, from + uintptr(len(b))
}

// Remote returns what the peer is told of the key.
func (key *Key) Remote() Remote { return Remote{key.Target.Addr(), key.Target.Key()} }

// use adds a use, by the holder of p. The caller holds keysMu.
func (key *Key) use(p Part) {
	if key.uses == 0 {
		key.part = p
		key.holder.busy.Push(&key.node)
	}
	key.uses++
	key.part.Retain()
}

// Use adds a use, for a caller that has one already.
func (key *Key) Use() {
	keysMu.Lock()
	defer keysMu.Unlock()
	key.use(key.part)
}

// Done ends one use. A key that is not kept dies with the last.
func (key *Key) Done() {
	keysMu.Lock()
	part := key.part
	key.uses--
	if original := key.original; original != nil && key.uses == 0 {
		key.original = nil
		defer original.Done()
	}
	switch {
	case key.uses > 0:
	case key.kept:
		key.lastUsed = key.holder.ticks
		key.holder.idle.Push(&key.node)
	default:
		key.revoke()
	}
	keysMu.Unlock()
	part.Release()
}

// Revoke kills the key at once, even if it is in use.
func (key *Key) Revoke() {
	keysMu.Lock()
	defer keysMu.Unlock()
	key.revoke()
}

// revoke returns once the key is dead and off its lists, whoever began that. The caller
// holds keysMu, which is let go meanwhile.
func (key *Key) revoke() {
	first := key.revoked == nil
	if first {
		key.revoked, key.kept = make(chan struct{}), false
		aliases := key.aliases
		key.aliases = nil
		for _, alias := range aliases {
			alias.revoke()
		}
	}
	keysMu.Unlock()
	if first {
		key.Target.Close()
		close(key.revoked)
	}
	<-key.revoked
	keysMu.Lock()
	key.node.Remove()
	key.unlist()
}

// unlist takes the key off its block's list, and so stops it from being kept.
func (key *Key) unlist() {
	key.kept = false
	b := key.block
	if at := b.firstKeyAfter(key.from); at < len(b.keys) && b.keys[at] == key {
		b.keys = slices.Delete(b.keys, at, at+1)
		b.keyed.Store(len(b.keys) > 0)
		key.holder.kept--
	}
}

// firstKeyAfter returns the index of the first key that ends after addr.
func (b *block) firstKeyAfter(addr uintptr) int {
	at, _ := slices.BinarySearchFunc(b.keys, addr+1, func(key *Key, end uintptr) int { return cmp.Compare(key.to, end) })
	return at
}

// Claim is called before p serves the peer that holds keys, which may be nil. It
// kills the keys that other peers have kept from earlier messages.
func (p Part) Claim(keys *Keys) { p.block.revokeKept(p.Bytes, keys) }

// revokeKept kills the kept keys that open any of the given bytes, except those of one
// holder. A key that is in use dies when that ends.
func (b *block) revokeKept(within []byte, except *Keys) {
	if !b.keyed.Load() {
		return
	}
	keysMu.Lock()
	defer keysMu.Unlock()
	from, to := bounds(within)
	for at := b.firstKeyAfter(from); at < len(b.keys) && b.keys[at].from < to; {
		switch key := b.keys[at]; {
		case key.holder == except:
			at++
		case key.uses > 0 && key.revoked == nil:
			key.unlist()
		default:
			key.revoke()
			at = b.firstKeyAfter(key.from) // The list may have changed meanwhile.
		}
	}
}

func (b *block) openTo(keys *Keys) bool {
	keysMu.Lock()
	defer keysMu.Unlock()
	return slices.ContainsFunc(b.keys, func(key *Key) bool { return key.holder == keys })
}
