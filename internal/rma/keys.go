package rma

import (
	"errors"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// retriesPerTick bounds the work of a tick, as thousands of windows may be waiting for memory.
const retriesPerTick = 16

// A keyState says how far a window is from being served by the device.
type keyState uint8

const (
	keyless     keyState = iota // No device is there, or it could do nothing with the window.
	keyWanted                   // The link has yet to try.
	keyed                       // The peer has been sent a key to every byte.
	keyRefused                  // The library serves it until the link is asked again.
	keyRetried                  // It is being asked again.
	keyHopeless                 // The memory can never be pinned.
)

// NeedsKey reports whether the active link has yet to try to make the window's key.
func (w *Window) NeedsKey() bool { return w.state == open && w.keyState == keyWanted }

// OnDevice reports whether the peer's Puts and Gets need no help from this side.
func (w *Window) OnDevice() bool { return w.state == open && w.keyState == keyed }

func (w *Window) setKeyState(next keyState) {
	if w.keyState >= keyRefused {
		w.target.refusedWindows--
	}
	if next >= keyRefused {
		w.target.refusedWindows++
	}
	w.keyState = next
	w.wakeCallers()
}

// dropKeys ends the peer's device's access at once.
func (w *Window) dropKeys() {
	for _, key := range w.keys {
		key.Revoke()
	}
	w.releaseKeys()
}

// releaseKeys lets each key die now, or with a bind that is still in the send queue.
func (w *Window) releaseKeys() {
	for _, key := range w.keys {
		key.Done()
	}
	w.keys = nil
	w.keyQueue.Remove()
	w.setKeyState(keyless)
}

// RefusedWindows returns how many windows the library serves, though the link has a device.
func (t *Target) RefusedWindows() int { return t.refusedWindows }

func (t *Target) wantKey(w *Window) {
	if w.state == open && w.rights&(wire.MayRead|wire.MayWrite) != 0 && len(w.part.Bytes) > 0 && t.conn.device != nil {
		w.keyState = keyWanted
		t.unkeyed.Push(&w.keyQueue)
	}
}

// sendKeys gives the peer's device the keys that it lacks, while the link has room.
func (t *Target) sendKeys() {
	c := t.conn
	for n := t.unkeyed.Front(); n != nil && c.device != nil && c.device.CanOpen() && c.items.CanSend(); {
		w, next := n.Value, n.Next()
		switch err := t.sendKey(w); {
		case err == nil && w.keyedBytes() < len(w.part.Bytes):
			continue
		case err == nil:
			n.Remove()
			w.setKeyState(keyed)
		case errors.Is(err, card.ErrNotYet):
		case card.IsLasting(err):
			n.Remove()
			w.setKeyState(keyHopeless)
		default:
			t.refused.Push(n)
			w.setKeyState(keyRefused)
			c.due.Mark(due.Tick)
		}
		n = next
	}
}

// keyedBytes returns how much of the window has keys. The last may be for less.
func (w *Window) keyedBytes() int {
	if w.spanBits == 0 {
		return len(w.keys) * len(w.part.Bytes)
	}
	return len(w.keys) << w.spanBits
}

// sendKey makes and sends the window's next key.
func (t *Target) sendKey(w *Window) error {
	c := t.conn
	if len(w.keys) == 0 {
		t.divide(w)
	}
	it, part := wire.Item{Tag: wire.Key, Aux: c.epoch}, w.part
	if w.spanBits > 0 {
		it.Tag, it.Mode = wire.KeySpan, uint8(w.spanBits)
		from := w.keyedBytes()
		part = part.Cut(from, from+min(1<<w.spanBits, len(part.Bytes)-from))
	}
	key, err := c.device.OpenForWindow(part, card.Grant{
		Read: w.rights&wire.MayRead != 0, Write: w.rights&wire.MayWrite != 0, Again: w.keyState == keyRetried})
	if err != nil {
		return err
	}
	place := key.Remote()
	it.Args = [wire.MaxArgs]uint64{w.id, place.Addr, wire.SpanKey(uint32(len(w.keys)), place.Key)}
	c.items.Send(it, nil)
	w.keys = append(w.keys, key)
	return nil
}

// divide cuts a window into spans if the device needs that, and the peer will take them.
// Otherwise a long window asks for one key of its own.
func (t *Target) divide(w *Window) {
	w.spanBits = 0
	bits := t.conn.device.KeyBits(w.part)
	if bits == 0 || !t.conn.Features.Has(wire.KeySpans) {
		return
	}
	// Spans count until the peer has forgotten their window, so that both sides count the same.
	if more := max((len(w.part.Bytes)-1)>>bits+1-w.spans, 0); t.spans+more <= wire.MaxSpans {
		w.spanBits, w.spans, t.spans = bits, w.spans+more, t.spans+more
	}
}

// NeedsTicks reports whether any window is waiting for memory.
func (t *Target) NeedsTicks() bool { return t.refused.Front() != nil }

// SlowTick asks again for the keys that have been refused longest.
func (t *Target) SlowTick() {
	for i := 0; i < retriesPerTick && t.refused.Front() != nil; i++ {
		n := t.refused.Front()
		n.Value.keyState = keyRetried
		t.unkeyed.Push(n)
		t.conn.due.Mark(due.Transmit)
	}
}

// dropKeys is called when a link has ended.
func (t *Target) dropKeys() {
	for _, w := range t.windows {
		w.dropKeys()
	}
}

// rekey is called when a link has been attached.
func (t *Target) rekey() {
	for _, w := range t.windows {
		t.wantKey(w)
	}
}
