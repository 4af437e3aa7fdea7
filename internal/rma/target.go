package rma

import (
	"fmt"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

type windowState uint8

const (
	open     windowState = iota
	needsKey             // It is open, and waits for the active link to make its key.
	revoking             // The peer has been asked to finish with it.
	closed               // Its memory has been released.
)

// A Window is memory that this side has exposed.
type Window struct {
	id      uint64
	state   windowState
	part    buffer.Part
	rights  wire.Rights
	key     *buffer.Key // Without one, the library does every operation.
	callers []due.Caller
}

// ID returns the number by which the peer knows the window.
func (w *Window) ID() uint64 { return w.id }

// NeedsKey reports whether the active link has yet to try to make the window's key.
func (w *Window) NeedsKey() bool { return w.state == needsKey }

// Closed reports whether the peer can no longer reach the memory.
func (w *Window) Closed() bool { return w.state == closed }

// Notify has caller woken when the window next gets its key, is revoked or closes.
func (w *Window) Notify(caller due.Caller) { w.callers = append(w.callers, caller) }

func (w *Window) enter(state windowState) {
	w.state = state
	for _, caller := range w.callers {
		caller.Wake()
	}
	w.callers = nil
}

// Close ends the peer's access at once. If the peer has not answered a revocation,
// one of its requests may then break the link.
func (w *Window) Close() {
	w.dropKey()
	w.part.Release()
	w.part = buffer.Part{}
	w.enter(closed)
}

func (w *Window) dropKey() {
	if w.key != nil {
		w.key.Revoke()
		w.key.Done()
		w.key = nil
	}
}

// A Target is the side that exposes windows.
type Target struct {
	conn *shared

	// A closed window stays until the peer answers, so that both sides count the same.
	windows map[uint64]*Window
	lastID  uint64
	unkeyed fifo.Queue[*Window]

	word [wordSize]byte // This holds the result of a Swap.
}

// Expose tells the peer of a new window, and retains part until that is closed.
func (t *Target) Expose(part buffer.Part, rights wire.Rights) (*Window, error) {
	if len(t.windows) >= maxWindows {
		return nil, ErrTooManyWindows
	}
	if t.windows == nil {
		t.windows = map[uint64]*Window{}
	}
	part.Claim(nil)
	t.lastID++
	w := &Window{id: t.lastID, part: part.Retain(), rights: rights}
	t.windows[w.id] = w
	t.wantKey(w)
	t.conn.items.Send(wire.Item{Tag: wire.Open, Mode: uint8(rights), Args: [wire.MaxArgs]uint64{w.id, uint64(len(part.Bytes))}}, nil)
	return w, nil
}

// Withdraw closes a window whose Expose has failed.
func (t *Target) Withdraw(w *Window) {
	t.Revoke(w.id)
	if w.key != nil {
		w.key.Done() // The key dies now, or with a bind that is still in the send queue.
		w.key = nil
	}
	w.Close()
}

// Revoke asks the peer to finish with a window, which closes when it has. It returns
// nil if the window is gone already.
func (t *Target) Revoke(id uint64) *Window {
	w := t.windows[id]
	if w != nil && w.state < revoking {
		w.enter(revoking)
		t.conn.items.Send(wire.Item{Tag: wire.Revoke, Args: [wire.MaxArgs]uint64{w.id}}, nil)
	}
	return w
}

func (t *Target) revokedArrived(id uint64) error {
	w := t.windows[id]
	if w == nil || w.state < revoking {
		return fmt.Errorf("the return of window %d, which was not asked for", id)
	}
	w.Close()
	delete(t.windows, id)
	return nil
}

// CloseAll closes every window.
func (t *Target) CloseAll() {
	for _, w := range t.windows {
		w.Close()
	}
}

func (t *Target) wantKey(w *Window) {
	if w.state == open && w.rights&(wire.MayRead|wire.MayWrite) != 0 && len(w.part.Bytes) > 0 && t.conn.device != nil {
		w.state = needsKey
		t.unkeyed.Push(w)
	}
}

// sendKeys gives the peer's device the keys that it lacks, while the link has room.
func (t *Target) sendKeys() {
	c := t.conn
	for t.unkeyed.Len() > 0 {
		w := *t.unkeyed.Front()
		if w.state == needsKey {
			if c.device == nil || !c.device.CanOpen() || !c.items.CanSend() {
				return
			}
			t.sendKey(w)
		}
		t.unkeyed.Pop()
	}
}

func (t *Target) sendKey(w *Window) {
	w.key = t.conn.device.OpenForWindow(w.part, w.rights&wire.MayRead != 0, w.rights&wire.MayWrite != 0)
	if w.key != nil {
		place := w.key.Remote()
		t.conn.items.Send(wire.Item{Tag: wire.Key, Aux: t.conn.epoch, Args: [wire.MaxArgs]uint64{w.id, place.Addr, uint64(place.Key)}}, nil)
	}
	w.enter(open)
}

// dropKeys is called when a link has ended.
func (t *Target) dropKeys() {
	for _, w := range t.windows {
		w.dropKey()
		if w.state == needsKey {
			w.enter(open)
		}
	}
	t.unkeyed = fifo.Queue[*Window]{}
}

// rekey is called when a link has been attached.
func (t *Target) rekey() {
	for _, w := range t.windows {
		t.wantKey(w)
	}
}
