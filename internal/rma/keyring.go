package rma

import (
	"fmt"
	"math"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// wholeWindow is the shift of a window that has one key, from a Key item.
const wholeWindow = 63

// A span is the bytes of a window that share a key, or the lack of one.
type span struct {
	from, to int
	place    buffer.Remote // This is where the byte at from lies.
	keyed    bool
}

func (s *span) has(offset int) bool { return s.from <= offset && offset < s.to }

// windowKeys are the keys to one of the peer's windows. The zero value has none.
type windowKeys struct {
	shift uint8 // This is log2 of a span's size, or 0 while there is no key.

	// Keys tend to come in order, and each request looks one up.
	first []buffer.Remote
	later map[uint64]buffer.Remote

	node fifo.Node[*windowKeys]
}

// spanAt returns the span that a byte of the window lies in.
func (k *windowKeys) spanAt(offset int) span {
	if k.shift == 0 {
		return span{to: math.MaxInt}
	}
	index := uint64(offset) >> k.shift
	s := span{from: int(index << k.shift), to: int(min((index+1)<<k.shift, math.MaxInt)), keyed: true}
	if index < uint64(len(k.first)) {
		s.place = k.first[index]
	} else {
		s.place, s.keyed = k.later[index]
	}
	return s
}

// opens reports whether a byte of the window has a key.
func (k *windowKeys) opens(offset int) bool {
	return uint64(offset)>>(k.shift&63) < uint64(len(k.first)) || k.spanAt(offset).keyed
}

func (k *windowKeys) set(index uint64, place buffer.Remote) {
	_, isLater := k.later[index]
	switch n := uint64(len(k.first)); {
	case index < n:
		k.first[index] = place
	case index == n && !isLater:
		k.first = append(k.first, place)
	case k.later == nil:
		k.later = map[uint64]buffer.Remote{index: place}
	default:
		k.later[index] = place
	}
}

// spans returns how many count towards [wire.MaxSpans].
func (k *windowKeys) spans() int {
	if k.shift == wholeWindow {
		return 0
	}
	return len(k.first) + len(k.later)
}

// A keyring has the keys that the peer has given for one link. The stream keeps keys
// in order, so the first for another link shows that these are of no more use.
type keyring struct {
	epoch   uint16
	windows fifo.List[*windowKeys]
	spans   int
}

// keyArrived takes in a Key or a KeySpan for w, which is nil if that window has gone.
func (r *keyring) keyArrived(it *wire.Item, w *remoteWindow) error {
	index, key := wire.SplitSpanKey(it.Args[2])
	shift := it.Mode
	if it.Tag == wire.Key {
		index, shift = 0, wholeWindow
	} else if shift < wire.MinSpanShift || shift > wire.MaxSpanShift {
		return fmt.Errorf("a key to a span of 2^%d bytes", shift)
	}
	if w == nil {
		return nil
	}
	if it.Tag == wire.KeySpan && (w.size == 0 || uint64(index) > (w.size-1)>>shift) {
		return fmt.Errorf("a key to span %d of 2^%d bytes, in a window of %d", index, shift, w.size)
	}
	for it.Aux != r.epoch && r.windows.Front() != nil {
		r.drop(r.windows.Front().Value)
	}
	k := &w.keys
	if k.shift != 0 && k.shift != shift {
		return fmt.Errorf("a key to a span of 2^%d bytes, after one of 2^%d", shift, k.shift)
	}
	r.epoch, k.shift, k.node.Value = it.Aux, shift, k
	r.windows.Push(&k.node)
	r.spans -= k.spans()
	k.set(uint64(index), buffer.Remote{Addr: it.Args[1], Key: key})
	r.spans += k.spans()
	if r.spans > wire.MaxSpans {
		return fmt.Errorf("keys to more than %d spans", wire.MaxSpans)
	}
	return nil
}

func (r *keyring) drop(k *windowKeys) {
	r.spans -= k.spans()
	k.node.Remove()
	*k = windowKeys{}
}
