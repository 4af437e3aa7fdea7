package rma

import (
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

type windowState uint8

const (
	open     windowState = iota
	revoking             // The peer has been asked to finish with it.
	closed               // Its memory has been released.
)

// A Window is memory that this side has exposed.
type Window struct {
	id      uint64
	state   windowState
	part    buffer.Part
	rights  wire.Rights
	target  *Target
	callers []due.Caller

	// The library does the operations on whatever has no key.
	keyState keyState
	keys     []*buffer.Key
	keyQueue fifo.Node[*Window]
	spanBits int // If it is not 0, there is a key for every 1<<spanBits bytes.
	spans    int // The peer may remember this many keys.
}

// ID returns the number by which the peer knows the window.
func (w *Window) ID() uint64 { return w.id }

// Closed reports whether the peer can no longer reach the memory.
func (w *Window) Closed() bool { return w.state == closed }

// Notify has caller woken once, when the state of the window or of its keys next changes.
func (w *Window) Notify(caller due.Caller) {
	if !slices.Contains(w.callers, caller) {
		w.callers = append(w.callers, caller)
	}
}

func (w *Window) enter(state windowState) {
	w.state = state
	w.keyQueue.Remove()
	w.wakeCallers()
}

func (w *Window) wakeCallers() {
	for _, caller := range w.callers {
		caller.Wake()
	}
	w.callers = nil
}

// Close ends the peer's access at once. If the peer has not answered a revocation,
// one of its requests may then break the link.
func (w *Window) Close() {
	w.dropKeys()
	w.part.Release()
	w.part = buffer.Part{}
	w.enter(closed)
}

// A Target is the side that exposes windows.
type Target struct {
	conn *shared

	// A closed window stays until the peer answers, so that both sides count the same.
	windows  map[uint64]*Window
	lastID   uint64
	returned []*Window // The peer has answered for these.

	unkeyed        fifo.List[*Window] // These wait for the link to make a key.
	refused        fifo.List[*Window] // These wait for a slow tick.
	refusedWindows int
	spans          int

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
	w := &Window{id: t.lastID, part: part.Retain(), rights: rights, target: t}
	w.keyQueue.Value = w
	t.windows[w.id] = w
	t.wantKey(w)
	t.conn.items.Send(wire.Item{Tag: wire.Open, Mode: uint8(rights), Args: [wire.MaxArgs]uint64{w.id, uint64(len(part.Bytes))}}, nil)
	return w, nil
}

// Withdraw closes a window whose Expose has failed.
func (t *Target) Withdraw(w *Window) {
	t.Revoke(w.id)
	w.releaseKeys()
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
	if !slices.Contains(t.returned, w) {
		t.returned = append(t.returned, w)
	}
	t.closeReturned()
	return nil
}

// closeReturned closes the windows that the peer has finished with. One whose key a further
// rail is still binding waits for that, since the key must not go from under the request.
func (t *Target) closeReturned() {
	t.returned = slices.DeleteFunc(t.returned, func(w *Window) bool {
		if slices.ContainsFunc(w.keys, (*buffer.Key).Binding) {
			return false
		}
		w.Close()
		delete(t.windows, w.id)
		t.spans -= w.spans
		return true
	})
}

// Window returns the window with the given number, or nil if it is gone.
func (t *Target) Window(id uint64) *Window { return t.windows[id] }

// CloseAll closes every window.
func (t *Target) CloseAll() {
	for _, w := range t.windows {
		w.Close()
	}
}
